"""Writes class-balanced samples of three data sets, which are small enough for a pretrained backbone on one CPU core.

python experiments/routing/make_samples.py data
"""

import sys
from pathlib import Path

import numpy as np

from kd_jax import data

# File stem -> the source, and the number of training and test images per class.
SAMPLES = {
    "photos": ("cifar100", 80, 30),
    "unseen_photos": ("cifar100", 1, 15),
    "unseen_mnist": ("mnist", 1, 10),
    "unseen_fashion": ("fashion-mnist", 1, 10),
    # Each entry has 5% of the source's test split.
    "mnist": ("mnist", 6000, 50),
    "fashion-mnist": ("fashion-mnist", 6000, 50),
    "cifar100": ("cifar100", 100, 5),
}


def write_sample(source: data.Source, train_count: int, test_count: int, path: Path) -> None:
    """Writes the first `train_count` training and `test_count` test images of each class to the .npz file `path`."""
    arrays = {"classes": np.array(source.classes)}
    images = data.cache_decoded_images(source, data.choose_geometry(source.get_encoded_image, len(source)))
    for split, class_size in (("train", train_count), ("test", test_count)):
        labels = np.where(source.splits == split, source.labels.astype(int), -1)
        class_indices = data.group_indices_by_class(labels, len(source.classes))
        sample_indices = np.concatenate([indices[:class_size] for indices in class_indices])
        arrays |= {f"{split}_images": images[sample_indices], f"{split}_labels": labels[sample_indices]}
    np.savez(path, **arrays)


if __name__ == "__main__":
    data_directory = Path(sys.argv[1])
    (data_directory / "samples").mkdir(exist_ok=True)
    sources = {name: data.open_source(data_directory / name) for name in {name for name, _, _ in SAMPLES.values()}}
    for stem, (source_name, *class_sizes) in SAMPLES.items():
        write_sample(sources[source_name], *class_sizes, data_directory / "samples" / f"{stem}.npz")
