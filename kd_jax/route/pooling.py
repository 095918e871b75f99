"""Combining the datasets of several domains into one, whose classes are those of all domains in order."""

from collections.abc import Iterable, Sequence

import numpy as np

from kd_jax import data

_MAX_OVERSAMPLING, _MAX_IMAGES_PER_DOMAIN = 10, 100_000


def compute_class_offsets(class_lists: Iterable[Sequence[str]]) -> np.ndarray:
    """Returns [num_domains] indices of each domain's first class, given each domain's class names."""
    return np.cumsum([0, *map(len, class_lists)])[:-1]


def compute_pooled_labels(datasets: Sequence[data.Dataset]) -> list[np.ndarray]:
    """Returns each dataset's labels as int32 indices into the concatenated classes of all `datasets`."""
    offsets = compute_class_offsets(dataset.classes for dataset in datasets)
    return [(dataset.labels + offset).astype(np.int32) for dataset, offset in zip(datasets, offsets)]


def concatenate_domains(domain_names: Sequence[str], datasets: Sequence[data.Dataset]) -> data.Dataset:
    """Returns all images of `datasets`, one per domain of `domain_names`, with classes named DOMAIN/CLASS."""
    classes = (
        f"{domain_name}/{class_name}"
        for domain_name, dataset in zip(domain_names, datasets)
        for class_name in dataset.classes
    )
    images = data.concatenate_rows([dataset.images for dataset in datasets])
    return data.Dataset(images, np.concatenate(compute_pooled_labels(datasets)), tuple(classes))


def pool_domains(domain_names: Sequence[str], datasets: Sequence[data.Dataset]) -> data.Dataset:
    """Concatenates the domains' datasets into the training set of a gating network.

    The gate is trained on class labels, which separate the domains better than domain labels do.

    Args:
        domain_names: The domain names.
        datasets: One training dataset per domain.

    Returns:
        A dataset with classes named DOMAIN/CLASS, resampled to the same number of images per domain.
    """
    image_counts = list(map(len, datasets))
    images_per_domain = min(max(image_counts), _MAX_OVERSAMPLING * min(image_counts), _MAX_IMAGES_PER_DOMAIN)
    resampled_datasets = [
        dataset.take(np.resize(np.random.default_rng(0).permutation(len(dataset)), images_per_domain))
        for dataset in datasets
    ]
    return concatenate_domains(domain_names, resampled_datasets)
