"""Writes the .npz inputs of the experiments in this directory.

python experiments/photos/make_arrays.py data
"""

import sys
from pathlib import Path

import numpy as np

from kd_jax import data


def save_splits(path, **datasets):
    arrays = {f"{split}_images": dataset.images[:] for split, dataset in datasets.items()}
    np.savez(path, **arrays, **{f"{split}_labels": dataset.labels for split, dataset in datasets.items()})


if __name__ == "__main__":
    data_directory = Path(sys.argv[1])
    # The first 1,000 test images, since the teacher would take minutes to score all 10,000.
    train, _, test = data.load(str(data_directory / "fashion-mnist"), validation=0)
    save_splits(data_directory / "fashion-mnist-1000.npz", train=train, test=test.take(np.arange(1000)))
    # The images of `defaults.py:cifar` for timm, and other training images on which to tune it.
    options = {"classes": ("::5",), "validation": 0}
    train, _, test = data.load(str(data_directory / "cifar100"), per_class=50, **options)
    superset = data.load(str(data_directory / "cifar100"), per_class=75, **options).train
    training_images = {image.tobytes() for image in train.images}
    val = superset.take(np.flatnonzero([image.tobytes() not in training_images for image in superset.images]))
    save_splits(data_directory / "cifar100-20.npz", train=train, val=val, test=test)
