"""Prediction and evaluation with a saved router."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from kd_jax import data, route, zoo
from kd_jax.data.depth_mismatch import describe_source_depth_mismatch, log_depth_mismatch
from kd_jax.data.lazy_decoding import create_lazy_dataset
from kd_jax.data.sources.options import DEFAULT_OPTIONS
from kd_jax.errors import make_unknown_name_error
from kd_jax.inference.inputs import ImageInput, read_in_chunks

REJECTED_LABEL = "none of these"


def predict(model_directory: Path, inputs: Sequence[ImageInput]) -> Iterator[dict[str, Any]]:
    """Yields a row per image. A rejected image has `REJECTED_LABEL` and an empty domain."""
    router = route.load(model_directory)
    for chunk, images in read_in_chunks(inputs, router.geometry):
        for (image_name, _), domain_index, label, confidence, _ in zip(chunk, *router(images)):
            if domain_index == route.REJECTED:
                yield {"path": image_name, "label": REJECTED_LABEL, "confidence": 0.0, "domain": ""}
            else:
                domain = router.domains[domain_index]
                yield {
                    "path": image_name,
                    "label": domain.classes[label],
                    "confidence": float(confidence),
                    "domain": domain.name,
                }


def evaluate(
    model_directory: Path, source: str | Path, *, source_options: data.SourceOptions = DEFAULT_OPTIONS
) -> dict[str, float]:
    """Evaluates a router on the evaluation images of one or more of its domains.

    Args:
        model_directory: The directory that contains model.json.
        source: Comma-separated `[NAME=]SOURCE` entries, with the names of the router's domains.
        source_options: Overrides for the detection of every source.

    Returns:
        The result of `route.summarize_with_deduplication`, and the image count as "images".
    """
    router = route.load(model_directory)
    training_hashes = zoo.load_training_image_hashes(model_directory)
    classes_by_domain = {domain.name: domain.classes for domain in router.domains}
    domain_specs = [str(source)] if Path(source).exists() else str(source).split(",")
    test_splits, duplicate_masks = {}, {}
    for domain_name, (path, _) in data.parse_domain_specs(domain_specs).items():
        if domain_name not in classes_by_domain:
            raise make_unknown_name_error("domain (specify it as NAME=SOURCE)", domain_name, classes_by_domain)
        domain_source = data.open_source(path, source_options)
        indices = data.select_evaluation_indices(domain_source, classes_by_domain[domain_name], training_hashes)
        log_depth_mismatch(describe_source_depth_mismatch(domain_source, router.geometry.intensity_range))
        test_splits[domain_name] = create_lazy_dataset(
            domain_source, classes_by_domain[domain_name], indices, router.geometry
        )
        duplicate_masks[domain_name] = np.zeros(len(indices), bool)
        if len(training_hashes):  # Hashing reads every image of the source.
            # No training indices are passed, because the router need not have been trained on this source.
            duplicate_masks[domain_name] = data.compute_duplicate_mask(
                domain_source, indices, indices[:0], training_hashes
            )

    summary = route.summarize_with_deduplication(route.predict_domains(router, test_splits), duplicate_masks)
    return summary | {"images": sum(map(len, test_splits.values()))}
