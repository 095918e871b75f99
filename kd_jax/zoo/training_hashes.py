"""The hashes of a model's training images, which its run directory stores."""

from pathlib import Path

import numpy as np

from kd_jax.data import EMPTY_HASHES
from kd_jax.zoo.serialization import METADATA_FILENAME, translate_load_errors

TRAINING_HASHES_FILENAME = "trained_on.npy"


def load_training_image_hashes(path: str | Path) -> np.ndarray:
    """Returns the hashes of a model's training images. They are empty if it was moved out of its run directory."""
    path = Path(path).expanduser().resolve()
    run_directories = (
        directory.parent
        for directory in (path, *path.parents)
        if directory.name == "model" and (directory / METADATA_FILENAME).is_file()
    )
    hashes_path = next(run_directories, path) / TRAINING_HASHES_FILENAME
    with translate_load_errors(hashes_path.parent):
        return np.load(hashes_path) if hashes_path.is_file() else EMPTY_HASHES
