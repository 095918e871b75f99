"""Sources in the IDX format of MNIST."""

import gzip
import math
import re
import zlib
from pathlib import Path

import numpy as np

from kd_jax.data.source import Source, list_files
from kd_jax.data.sources.arrays import create_array_source
from kd_jax.errors import UserError

IDX_IMAGE_FILENAME = re.compile(
    r"(?P<prefix>[^.]*?)(?P<split>train|t10k|test)[-_.]images[-_.]idx3[-_.]ubyte(\.gz)?", re.IGNORECASE
)


def read_idx(path: Path, rank: int) -> np.ndarray:
    """Reads an IDX file of unsigned bytes with `rank` dimensions. A `.gz` file is decompressed."""
    try:
        file_bytes = gzip.decompress(path.read_bytes()) if path.suffix.lower() == ".gz" else path.read_bytes()
    except (OSError, EOFError, zlib.error) as error:
        raise UserError(f"Cannot read {path}: {error}.") from error
    header_size = 4 + 4 * rank
    if file_bytes[:4] != bytes([0, 0, 8, rank]) or len(file_bytes) < header_size:
        raise UserError(
            f"{path} is not an IDX file of bytes with {rank} dimensions: expected a {header_size}-byte header with "
            f"magic number 0x{0x800 + rank:08x}, got {len(file_bytes)} bytes starting with 0x{file_bytes[:4].hex()}."
        )
    shape = np.frombuffer(file_bytes, ">u4", rank, 4).tolist()
    if 0 in shape or len(file_bytes) - header_size != math.prod(shape):
        raise UserError(f"{path} is corrupt: it has {len(file_bytes) - header_size} bytes for the shape {shape}.")
    return np.frombuffer(file_bytes, np.uint8, offset=header_size).reshape(shape)


def _find_image_files(directory: Path, prefix: str | None) -> dict[str, Path]:
    """Returns the image file of each split. If `prefix` is not None, other file name prefixes are skipped."""
    image_files: dict[str, Path] = {}
    for path in list_files(directory):
        if (match := IDX_IMAGE_FILENAME.fullmatch(path.name)) and prefix in (None, match["prefix"]):
            first_path = image_files.setdefault("train" if match["split"].lower() == "train" else "test", path)
            if path.name not in (first_path.name, first_path.name + ".gz"):
                raise UserError(
                    f"{directory} contains two IDX datasets, {first_path.name} and {path.name}. "
                    "Set data.source to an image file of one of them."
                )
    if not image_files:
        raise UserError(f"{directory} has no IDX file named like train-images-idx3-ubyte.")
    return image_files


def read_idx_source(path: Path) -> Source:
    """Reads one image file and one label file per split.

    Args:
        path: A directory with one dataset, or an image file, which selects the dataset with its file name prefix.
    """
    match = IDX_IMAGE_FILENAME.fullmatch(path.name)
    directory = path.parent if path.is_file() else path
    files_by_name = {file.name.lower().removesuffix(".gz"): file for file in reversed(list_files(directory))}
    split_arrays, evidence = [], []
    for split, file in sorted(_find_image_files(directory, match and match["prefix"]).items(), reverse=True):
        label_filename = file.name.lower().removesuffix(".gz").replace("images", "labels").replace("idx3", "idx1")
        images = read_idx(file, 3)
        labels = read_idx(files_by_name.get(label_filename, directory / label_filename), 1)
        if len(images) != len(labels):
            raise UserError(f"{file} has {len(images)} images, but {label_filename} has {len(labels)} labels.")
        evidence.append(f"The {split} split is the IDX file {file.name}.")
        if file.name.lower().startswith("emnist"):
            images = images.transpose(0, 2, 1)
            evidence.append(f"{file.name} is transposed, because EMNIST stores images in column-major order.")
        split_arrays.append((images, labels, np.full(len(labels), split)))
    if len(image_sizes := {images.shape[1:] for images, _, _ in split_arrays}) > 1:
        raise UserError(f"The IDX files in {directory} must have one image size, got {sorted(image_sizes)}.")
    images, labels, splits = map(np.concatenate, zip(*split_arrays))
    return create_array_source(str(path), images, labels, splits).add_evidence("idx", evidence)
