"""Finding the pairs of image and mask files in a segmentation directory."""

import dataclasses
import enum
from collections.abc import Sequence
from pathlib import Path

from kd_jax.data.source import find_images, list_subdirectories
from kd_jax.data.sources.split_names import SPLIT_NAMES
from kd_jax.errors import UserError, format_name_list

_IMAGE_DIRECTORY_NAMES = ("images", "jpegimages")
_MASK_DIRECTORY_NAMES = ("masks", "segmentationclassaug", "segmentationclass")
_VOC_VALIDATION_LIST = "ImageSets/Segmentation/val.txt"
_MASK_DIRECTORY_SUFFIXES = ("annot", "_annot", "_masks", "_labels")


class MaskLayout(enum.StrEnum):
    """The directory layout of a segmentation source. The value is a description for messages."""

    FLAT = "images/ and masks/"
    VOC = "PASCAL VOC"
    SPLITS = "image and mask directories per split"


@dataclasses.dataclass(frozen=True)
class MaskPair:
    """An image file, its mask file, and their split: "train", "val" or "test"."""

    image: str
    mask: str
    split: str


def find_mask_pairs(source_directory: Path) -> tuple[MaskLayout, list[MaskPair]]:
    """Pairs masks with the images of the same relative path and stem. Images without a mask are skipped.

    Args:
        source_directory: A directory with images/ and masks/; a PASCAL VOC directory; or a directory that has, for
            each split, SPLIT/ and SPLITannot/ as CamVid does, or SPLIT/images/ and SPLIT/masks/. In VOC, the images of
            ImageSets/Segmentation/val.txt are the validation split, and all others, including those of SBD's
            SegmentationClassAug/, are the training split.

    Returns:
        The layout, and at least one pair.

    Raises:
        UserError: If `source_directory` has none of these layouts, has no mask, or has a mask without an image.
    """
    subdirectories = _index_subdirectories(source_directory)
    if directories := _find_image_and_mask_directories(subdirectories):
        layout = MaskLayout.VOC if "jpegimages" in subdirectories else MaskLayout.FLAT
        mask_pairs = _create_mask_pairs(*directories, "train")
        if layout is MaskLayout.VOC and (source_directory / _VOC_VALIDATION_LIST).is_file():
            mask_pairs = _split_voc_pairs(mask_pairs, source_directory / _VOC_VALIDATION_LIST, subdirectories)
    elif split_directories := _find_split_directories(subdirectories):
        layout = MaskLayout.SPLITS
        mask_pairs = [mask_pair for arguments in split_directories for mask_pair in _create_mask_pairs(*arguments)]
    else:
        raise UserError(
            f"{source_directory} needs the directories `images` and `masks`, or `train` and `trainannot`, with files "
            f"of the same names; its subdirectories are [{format_name_list(subdirectories, 5)}]."
        )
    if not mask_pairs:
        raise UserError(f"{source_directory} contains no mask.")
    return layout, mask_pairs


def has_mask_layout(source_spec: str | Path) -> bool:
    """Returns whether `source_spec` is a directory in a layout of `find_mask_pairs` that has at least one mask file."""
    source_directory = Path(source_spec).expanduser()
    if not str(source_spec) or not source_directory.is_dir():
        return False
    subdirectories = _index_subdirectories(source_directory)
    directory_pair = _find_image_and_mask_directories(subdirectories)
    return any(
        find_images(directories[1])
        for directories in ([directory_pair] if directory_pair else _find_split_directories(subdirectories))
    )


def _index_subdirectories(directory: Path) -> dict[str, Path]:
    return {subdirectory.name.lower(): subdirectory for subdirectory in list_subdirectories(directory)}


def _find_directory(subdirectories: dict[str, Path], candidate_names: Sequence[str]) -> Path | None:
    return next(
        (subdirectories[directory_name] for directory_name in candidate_names if directory_name in subdirectories), None
    )


def _find_image_and_mask_directories(subdirectories: dict[str, Path]) -> tuple[Path, Path] | None:
    image_directory, mask_directory = (
        _find_directory(subdirectories, _IMAGE_DIRECTORY_NAMES),
        _find_directory(subdirectories, _MASK_DIRECTORY_NAMES),
    )
    return (image_directory, mask_directory) if image_directory and mask_directory else None


def _find_split_directories(subdirectories: dict[str, Path]) -> list[tuple[Path, Path, str]]:
    """Returns the image directory, mask directory and name of each split that has masks."""
    split_directories = []
    for directory_name, split in SPLIT_NAMES.items():
        if directory_name not in subdirectories:
            continue
        if mask_directory := _find_directory(
            subdirectories, [directory_name + suffix for suffix in _MASK_DIRECTORY_SUFFIXES]
        ):
            split_directories.append((subdirectories[directory_name], mask_directory, split))
        elif directories := _find_image_and_mask_directories(_index_subdirectories(subdirectories[directory_name])):
            split_directories.append((*directories, split))
    return split_directories


def _split_voc_pairs(
    mask_pairs: list[MaskPair], validation_list_path: Path, subdirectories: dict[str, Path]
) -> list[MaskPair]:
    """Assigns the images of `validation_list_path` to "val". VOC's masks replace SBD's, which are less exact."""
    if "segmentationclass" in subdirectories:
        voc_pairs = _create_mask_pairs(subdirectories["jpegimages"], subdirectories["segmentationclass"], "train")
        mask_pairs = list({mask_pair.image: mask_pair for mask_pair in (*mask_pairs, *voc_pairs)}.values())
    validation_stems = set(validation_list_path.read_text("utf-8-sig", errors="replace").split())
    return [
        dataclasses.replace(mask_pair, split="val") if Path(mask_pair.image).stem in validation_stems else mask_pair
        for mask_pair in mask_pairs
    ]


def _create_mask_pairs(image_directory: Path, mask_directory: Path, split: str) -> list[MaskPair]:
    image_files, mask_files = (
        {Path(file).relative_to(directory).with_suffix(""): file for file in find_images(directory)}
        for directory in (image_directory, mask_directory)
    )
    if unpaired_masks := [file for stem, file in mask_files.items() if stem not in image_files]:
        raise UserError(f"No image filename matches the mask {format_name_list(unpaired_masks, 5)}.")
    return [MaskPair(image_files[stem], file, split) for stem, file in mask_files.items()]
