"""A source: the images, labels and splits of a dataset, listed without decoding any image."""

import dataclasses
import os
import unicodedata
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Literal, Self

import numpy as np

from kd_jax.data.image_files import EncodedImage
from kd_jax.data.images import SUFFIXES
from kd_jax.data.run_outputs import is_run_output
from kd_jax.errors import UserError
from kd_jax.fingerprint import compute_fingerprint

MAX_CLASSES = 100_000
SPLITS = ("train", "val", "test")

# One class name per image, or one set of class names per image if multi-label.
type NamedLabels = Sequence[str] | Sequence[set[str]]


@dataclasses.dataclass(frozen=True, eq=False)
class Source:
    """The result of source detection.

    Attributes:
        name: The path or dataset name, for messages.
        classes: The class names, in label order.
        labels: [N] class indices, or [N, num_classes] multi-hot labels.
        splits: [N] strings, each "train", "val" or "test".
        get_encoded_image: Returns the encoded image at an index.
        content_hash: A hash that changes whenever an image or the order of the images may have changed.
        files: The path of each image. Empty if the images are not separate files.
        layout: The storage layout that was read, such as "class_directories" or "parquet".
        evidence: One sentence per decision that detection made.
        warnings: One sentence per group of files or rows that was skipped.
    """

    name: str
    classes: tuple[str, ...]
    labels: np.ndarray
    splits: np.ndarray
    get_encoded_image: Callable[[int], EncodedImage]
    content_hash: str
    files: Sequence[str] = ()
    layout: str = ""
    evidence: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        if len(self.classes) > MAX_CLASSES:
            raise UserError(f"{self.name} has {len(self.classes):,} classes; the limit is {MAX_CLASSES:,}.")

    def __len__(self) -> int:
        return len(self.labels)

    @property
    def label_type(self) -> Literal["single", "multi"]:
        return "multi" if self.labels.ndim == 2 else "single"

    @property
    def split_counts(self) -> dict[str, int]:
        """The image count of each split that the source defines."""
        return {split: image_count for split in SPLITS if (image_count := int((self.splits == split).sum()))}

    def add_evidence(self, layout: str, evidence: Iterable[str], warnings: Iterable[str] = ()) -> Self:
        """Returns a copy with `layout` set, and with `evidence` and `warnings` before the existing entries."""
        return dataclasses.replace(
            self, layout=layout, evidence=(*evidence, *self.evidence), warnings=(*warnings, *self.warnings)
        )


def normalize_name(name: str) -> str:
    """Strips a name and converts it to NFC, because macOS and Linux store accents differently."""
    return unicodedata.normalize("NFC", name.strip())


def normalize_case(name: str) -> str:
    """Returns a key that is equal for names that differ only in letter case, character width or space character."""
    return unicodedata.normalize("NFKC", name).casefold()


def is_hidden(filename: str) -> bool:
    """Returns whether a file name is a dot file or operating system metadata."""
    return filename.startswith(".") or filename in ("__MACOSX", "@eaDir")


def is_image(filename: str) -> bool:
    """Returns whether a file name has an image extension."""
    return os.path.splitext(filename)[1].lower() in SUFFIXES


def list_subdirectories(directory: Path) -> list[Path]:
    """Returns the subdirectories sorted by name, without hidden directories and the output of runs."""
    paths = (Path(entry) for entry in os.scandir(directory) if entry.is_dir() and not is_hidden(entry.name))
    return sorted(path for path in paths if not is_run_output(path))


def list_files(directory: Path) -> list[Path]:
    """Returns the files directly in a directory, sorted by name, without hidden files."""
    filenames = sorted(entry.name for entry in os.scandir(directory) if entry.is_file() and not is_hidden(entry.name))
    return [directory / filename for filename in filenames]


def find_images(directory: Path | str, _ancestors: tuple[str, ...] = ()) -> list[str]:
    """Returns the paths of all image files below a directory, sorted by name.

    Symbolic links are followed unless they form a cycle. Hidden entries and the output of runs are skipped.
    """
    real_path = os.path.realpath(directory)
    if real_path in _ancestors:
        return []
    paths: list[str] = []
    for entry in sorted(os.scandir(directory), key=lambda entry: entry.name):
        if is_hidden(entry.name):
            continue
        if entry.is_dir():
            if not is_run_output(Path(entry)):
                paths += find_images(entry.path, (*_ancestors, real_path))
        elif is_image(entry.name):
            paths.append(entry.path)
    return paths


def hash_file_metadata(files: Iterable[str | Path]) -> str:
    """Hashes each file's path, size, mtime and ctime. A copy can preserve the size and mtime, but not the ctime."""

    def format_metadata(file: str | Path) -> str:
        stat_result = os.stat(file)
        return f"{os.path.abspath(file)} {stat_result.st_size} {stat_result.st_mtime_ns} {stat_result.st_ctime_ns}"

    return compute_fingerprint("\n".join(map(format_metadata, files)))


def encode_labels(labels: NamedLabels, class_order: Sequence[str] = ()) -> tuple[tuple[str, ...], np.ndarray]:
    """Converts class names to numeric labels.

    Args:
        labels: One class name per image, or one set of names per image.
        class_order: The order of the classes. Names that it lacks follow in alphabetical order.

    Returns:
        The classes that occur, and [N] int32 class indices or [N, num_classes] uint8 multi-hot labels.
    """
    class_names = {class_name for label in labels for class_name in (label if isinstance(label, set) else (label,))}
    classes = (
        *(class_name for class_name in dict.fromkeys(class_order) if class_name in class_names),
        *sorted(class_names - set(class_order)),
    )
    class_indices = {class_name: index for index, class_name in enumerate(classes)}
    if not isinstance(labels[0], set):
        return classes, np.array([class_indices[str(label)] for label in labels], np.int32)
    multi_hot_labels = np.zeros((len(labels), len(classes)), np.uint8)
    for index, label in enumerate(labels):
        multi_hot_labels[index, [class_indices[class_name] for class_name in label]] = 1
    return classes, multi_hot_labels


def create_file_source(
    source_name: str, files: Sequence[str], labels: NamedLabels, splits: Sequence[str], class_order: Sequence[str] = ()
) -> Source:
    """Creates a source that reads its images from files.

    Args:
        source_name: The source name, for messages.
        files: N image paths.
        labels: N class names, or N sets of class names.
        splits: N split names: "train", "val" or "test".
        class_order: The order of the classes, as `encode_labels` takes it.
    """
    classes, encoded_labels = encode_labels(labels, class_order)
    content_hash = hash_file_metadata(files)
    return Source(
        source_name, classes, encoded_labels, np.array(splits), lambda index: Path(files[index]), content_hash, files
    )
