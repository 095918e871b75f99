"""The features that the feature gate reads from a frozen backbone."""

import dataclasses
import functools
from collections.abc import Iterable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from kd_jax import losses, zoo
from kd_jax.data import ArrayOrLazy
from kd_jax.errors import UserError
from kd_jax.fingerprint import compute_fingerprint
from kd_jax.progress import Progress
from kd_jax.training import Stages

_CHUNK_SIZE = 256


class Features(NamedTuple):
    """A backbone's float32 features of N images.

    Attributes:
        embedding: [N, D] L2-normalized embeddings, which determine the domain and the label.
        low_level: [N, C] L2-normalized spatial means of the first feature map, which only rejection reads.
    """

    embedding: np.ndarray
    low_level: np.ndarray


def concatenate_features(features: Iterable[Features]) -> Features:
    """Returns the features of the images of all entries of `features`, in order."""
    return Features(*map(np.concatenate, zip(*features)))


def _apply_backbone(backbone: zoo.Model, images: Array) -> dict[str, Array]:
    outputs = backbone(images)
    if not outputs.features:
        raise UserError(f"backbone must return feature maps, but {type(backbone.module).__name__} returns none.")
    return {
        "embedding": losses.unit(outputs.embedding),
        "low_level": losses.unit(outputs.features[0].astype(jnp.float32).mean((1, 2))),
    }


def extract_features(backbone: zoo.Model, images: ArrayOrLazy) -> Features:
    """Runs a built-in network in float32 on [N, H, W, C] uint8 images."""
    return Features(**zoo.map_model_batches(_apply_backbone, zoo.set_precision(backbone, "float32"), images))


@dataclasses.dataclass(frozen=True, eq=False)
class FeatureCache:
    """Stores the results of `extract_features` as stages.

    Unlike `Stages.cache_model_outputs`, it hashes the backbone's weights once for any number of stages.

    Attributes:
        backbone: The frozen network.
        stages: The stage cache.
    """

    backbone: zoo.Model
    stages: Stages

    @functools.cached_property
    def digest(self) -> str:
        """The hash that `compute_fingerprint` reads. It omits the intensity range, which only affects decoding."""
        backbone = zoo.set_precision(self.backbone, "float32")
        geometry = dataclasses.replace(backbone.preprocessing.geometry, intensity_range=None)
        preprocessing = dataclasses.replace(backbone.preprocessing, geometry=geometry)
        return compute_fingerprint(dataclasses.replace(backbone, preprocessing=preprocessing))

    def _compute_feature_arrays(self, images: ArrayOrLazy) -> dict[str, np.ndarray]:
        chunk_features = []
        with Progress("Extracting features", len(images), "images") as progress:
            for start_index in range(0, len(images), _CHUNK_SIZE):
                chunk_features.append(extract_features(self.backbone, images[start_index : start_index + _CHUNK_SIZE]))
                progress.update(len(chunk_features[-1].embedding))
        return concatenate_features(chunk_features)._asdict()

    def extract_features(self, images: ArrayOrLazy, stage_name: str) -> Features:
        """Returns the features of [N, H, W, C] uint8 images. Lazy `images` are not read if the stage is cached."""
        return Features(**self.stages.compute(stage_name, self._compute_feature_arrays, images))
