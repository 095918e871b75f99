"""Measuring a router's inference time and size."""

import math
import time
from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np

from kd_jax import data, zoo
from kd_jax.route.feature_router import FeatureRouter
from kd_jax.route.gate import GateRouter
from kd_jax.route.router import Router
from kd_jax.route.rules import RuleRouter

_MAX_TIMED_IMAGES_PER_DOMAIN = 200
# A pretrained backbone processes only tens of images per second on a CPU.
_MAX_TIMED_BACKBONE_IMAGES = 32


class GateCandidate(NamedTuple):
    """One of several routers that are compared on validation images.

    Attributes:
        method: "features" or "gate".
        router: The router.
        val_splits: Domain name -> validation images at `router.geometry`. All candidates have the same images.
        validation_cdcl: The CDCL on `val_splits` without rejection, averaged over domains.
    """

    method: str
    router: Router
    val_splits: dict[str, data.Dataset]
    validation_cdcl: float


def count_router_bytes(router: Router) -> int:
    """Returns the size in bytes of a built-in router's networks and feature statistics."""
    if isinstance(router, FeatureRouter):
        experts = [expert for domain in router.domains if domain.ensemble for expert in domain.ensemble.experts]
        statistics_bytes = sum(
            array.nbytes
            for domain in router.domains
            for array in (*domain.embedding_statistics, *domain.low_level_statistics)
        )
        return statistics_bytes + sum(map(zoo.count_variable_bytes, [router.backbone, *experts]))
    assert isinstance(router, GateRouter | RuleRouter)
    networks = [expert for domain in router.domains for expert in domain.experts]
    networks += [router.gate] if isinstance(router, GateRouter) else []
    return sum(map(zoo.count_variable_bytes, networks))


def _sample_images(datasets: Mapping[str, data.Dataset], max_images_per_domain: int) -> np.ndarray:
    return np.concatenate(
        [dataset.images[:: math.ceil(len(dataset) / max_images_per_domain)] for dataset in datasets.values()]
    )


def _time_call(predict: Callable[[np.ndarray], object], images: np.ndarray) -> float:
    start_time = time.perf_counter()
    predict(images)
    return time.perf_counter() - start_time


def profile_router(router: Router, test_splits: Mapping[str, data.Dataset]) -> dict[str, float]:
    """Measures a built-in router's throughput and size.

    Args:
        router: The router.
        test_splits: Domain name -> dataset at `router.geometry`, from which the timed images are sampled.

    Returns:
        "thousand_images_seconds" and "weights_megabytes".
    """
    images_per_domain = _MAX_TIMED_IMAGES_PER_DOMAIN
    if isinstance(router, FeatureRouter):
        images_per_domain = max(1, _MAX_TIMED_BACKBONE_IMAGES // len(test_splits))
    images = _sample_images(test_splits, images_per_domain)
    router(images)  # The first call includes JIT compilation.
    return {
        "thousand_images_seconds": _time_call(router, images) * 1000 / len(images),
        "weights_megabytes": count_router_bytes(router) / 1e6,
    }


def measure_router_latency(router: Router, dataset: data.Dataset) -> float:
    """Returns the median time in seconds to route the first image of `dataset`, which is at `router.geometry`."""
    image = dataset.images[:1]
    durations = [_time_call(router, image) for _ in range(4)]
    return float(np.median(durations[1:]))  # The first call includes JIT compilation.
