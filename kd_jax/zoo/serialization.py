"""The directory format of every saved model: JSON and safetensors. Nothing is pickled, and no code is imported."""

import contextlib
import dataclasses
import os
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy
from flax import traverse_util

from kd_jax.data import Geometry
from kd_jax.errors import UserError, format_name_list, summarize_error
from kd_jax.files import read_json, replace_path_atomically, write_json
from kd_jax.zoo.preprocessing import Preprocessing

# The newest version that can be read. `choose_format_version` returns the version to write.
FORMAT_VERSION = 2
METADATA_FILENAME, WEIGHTS_FILENAME = "model.json", "model.safetensors"


def serialize_arrays(arrays: dict[str, Any]) -> bytes:
    """Encodes nested dictionaries of arrays as safetensors, with "/" between the keys of a path."""
    flat_arrays = traverse_util.flatten_dict(arrays, sep="/")
    return safetensors.numpy.save(
        {array_name: np.asarray(array, order="C") for array_name, array in flat_arrays.items()}
    )


def deserialize_arrays(serialized_arrays: bytes) -> dict[str, Any]:
    """Decodes the result of `serialize_arrays`."""
    return traverse_util.unflatten_dict(dict(sorted(safetensors.numpy.load(serialized_arrays).items())), sep="/")


@contextlib.contextmanager
def translate_load_errors(directory: str | Path, message: str = "") -> Iterator[None]:
    """Converts any exception into a `UserError` with `message`, which by default reports `directory` as corrupt."""
    try:
        yield
    except UserError:
        raise
    except Exception as error:
        message = message or f"The saved model in {directory} is corrupt"
        raise UserError(f"{message} ({summarize_error(f'{type(error).__name__}: {error}')}).") from error


def find_model_directory(path: str | Path) -> Path:
    """Returns the directory that holds model.json, given that directory or its run directory."""
    path = Path(path).expanduser()
    for directory in (path, path / "model"):
        if (directory / METADATA_FILENAME).is_file():
            return directory
    reason = f"it has no {METADATA_FILENAME}" if path.exists() else "it does not exist"
    raise UserError(f"{path} is not a saved model: {reason}.")


def choose_format_version(geometry: Geometry | None) -> int:
    """Returns the oldest format version that can store a model. Version 2 adds `geometry.intensity_range`."""
    return 2 if geometry and geometry.intensity_range else 1


def write_artifact(
    directory: Path, model_kind: str, metadata: dict[str, Any], arrays: dict[str, Any], *, format_version: int = 1
) -> None:
    """Writes model.json and model.safetensors. Use `replace_model_directory` to make the write atomic.

    Args:
        directory: The output directory, which is created if necessary.
        model_kind: The type of artifact, such as "classifier".
        metadata: The fields of model.json, besides the format version, the kind and the checksum.
        arrays: Nested dictionaries of arrays.
        format_version: For a model, the result of `choose_format_version`.
    """
    weight_bytes = serialize_arrays(arrays)
    directory.mkdir(parents=True, exist_ok=True)
    (directory / WEIGHTS_FILENAME).write_bytes(weight_bytes)
    header = {"format_version": format_version, "kind": model_kind, "weights_crc32": zlib.crc32(weight_bytes)}
    write_json(directory / METADATA_FILENAME, header | metadata)


def read_metadata(path: str | Path) -> dict[str, Any]:
    """Returns the model.json of a model directory or run directory, after checking its format version."""
    directory = find_model_directory(path)
    with translate_load_errors(directory):
        metadata = read_json(directory / METADATA_FILENAME)
        if metadata["format_version"] > FORMAT_VERSION:
            raise UserError(
                f"The model in {directory} has format version {metadata['format_version']}, and this kd_jax "
                f"reads up to {FORMAT_VERSION}. Upgrade kd_jax."
            )
        return metadata | {"kind": str(metadata["kind"])}


def read_artifact(path: str | Path, model_kind: str) -> tuple[dict[str, Any], dict[str, Any]]:
    """Returns the metadata and arrays that `write_artifact` wrote, after checking the `model_kind` and the checksum."""
    directory, metadata = find_model_directory(path), read_metadata(path)
    if metadata["kind"] != model_kind:
        raise UserError(f"The model in {directory} is a {metadata['kind']}, but a {model_kind} is required.")
    with translate_load_errors(directory):
        weight_bytes = (directory / WEIGHTS_FILENAME).read_bytes()
        if zlib.crc32(weight_bytes) != metadata["weights_crc32"]:
            raise UserError(f"The saved model in {directory} is corrupt: {WEIGHTS_FILENAME} fails its checksum.")
        return metadata, deserialize_arrays(weight_bytes)


def check_replaceable(directory: Path) -> None:
    """Raises a `UserError` unless `directory` is absent, empty, or holds a saved model and nothing else."""
    entry_names = (
        {entry_name for entry_name in os.listdir(directory) if entry_name != ".DS_Store"}
        if directory.is_dir()
        else set()
    )
    if directory.is_file() or (entry_names and METADATA_FILENAME not in entry_names):
        raise UserError(f"{directory} exists and is not a saved model, so it will not be replaced.")
    if extra_names := entry_names - {METADATA_FILENAME, WEIGHTS_FILENAME, "backbone", "experts", "gate"}:
        raise UserError(
            f"{directory} also contains {format_name_list(sorted(extra_names), 3)}, so it will not be replaced. "
            "Move those entries, or choose another directory."
        )


@contextlib.contextmanager
def replace_model_directory(directory: str | Path) -> Iterator[Path]:
    """Yields a temporary path, which atomically replaces `directory` on success. See `check_replaceable`."""
    directory = Path(directory).expanduser()
    check_replaceable(directory)
    with replace_path_atomically(directory.resolve()) as temporary_path:
        yield temporary_path


def serialize_geometry(geometry: Geometry) -> dict[str, Any]:
    """Returns the `geometry` field of model.json. An unset `intensity_range` is omitted, since version 1 rejects it."""
    return {
        field_name: field_value
        for field_name, field_value in dataclasses.asdict(geometry).items()
        if field_value is not None
    }


def serialize_preprocessing(preprocessing: Preprocessing) -> dict[str, Any]:
    """Returns the `preprocessing` field of model.json."""
    return dataclasses.asdict(preprocessing) | {"geometry": serialize_geometry(preprocessing.geometry)}


def deserialize_preprocessing(fields: dict[str, Any]) -> Preprocessing:
    """Decodes the result of `serialize_preprocessing`. Raises a `ValueError` for invalid values."""
    mean, std = (tuple(map(float, fields[statistic_name])) for statistic_name in ("mean", "std"))
    preprocessing = Preprocessing(Geometry(**fields["geometry"]), mean, std, float(fields["crop"]))
    preprocessing.validate()
    return preprocessing


def check_shapes(expected: Any, actual: Any) -> None:
    """Raises a `ValueError` that names the first path at which two nested dictionaries of arrays differ in shape."""
    expected_shapes, actual_shapes = (
        {path: array.shape for path, array in traverse_util.flatten_dict(arrays, sep="/").items()}
        for arrays in (expected, actual)
    )
    if differences := expected_shapes.items() ^ actual_shapes.items():
        path, _ = min(differences)
        raise ValueError(
            f"the weights do not fit the architecture at {path}: expected {expected_shapes.get(path, 'no array')}, "
            f"got {actual_shapes.get(path, 'no array')}"
        )
