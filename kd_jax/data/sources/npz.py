"""Sources that are NumPy `.npz` archives."""

import re
import zipfile
import zlib
from collections.abc import Collection
from pathlib import Path

import numpy as np

from kd_jax.data.source import SPLITS, Source
from kd_jax.data.sources.arrays import create_array_source
from kd_jax.data.sources.options import SourceOptions
from kd_jax.data.sources.split_names import SPLIT_NAMES
from kd_jax.errors import UserError, format_name_list, summarize_error

_IMAGE_KEYS = ("images", "image", "imgs", "x", "data", "arr_0")
_LABEL_KEYS = ("labels", "label", "y", "targets", "target", "arr_1")
_CLASS_NAME_KEYS = ("classes", "class_names", "label_names", "target_names")
_SPLIT_AFFIX = re.compile(rf"^({'|'.join(SPLIT_NAMES)})_|_({'|'.join(SPLIT_NAMES)})$")


def _find_keys(path: Path, keys: Collection[str], valid_names: Collection[str], parameter_name: str) -> dict[str, str]:
    """Returns the key of each split's array. A key is one of `valid_names`, with an optional split prefix or suffix."""
    split_keys: dict[str, str] = {}
    for key in keys:
        if key.lower() in valid_names or _SPLIT_AFFIX.sub("", key.lower()) in valid_names:
            affix = _SPLIT_AFFIX.search(key.lower())
            split = SPLIT_NAMES[affix[1] or affix[2]] if affix else "train"
            if split_keys.setdefault(split, key) != key:
                raise UserError(f"{path} has both {split_keys[split]!r} and {key!r}. Choose one with {parameter_name}.")
    if not split_keys:
        raise UserError(
            f"{path} has no array named {format_name_list(valid_names, 4)}. "
            f"Set {parameter_name} to one of {format_name_list(keys)}."
        )
    return split_keys


def read_npz_source(path: Path, options: SourceOptions) -> Source:
    """Reads the arrays `images` and `labels`, or one pair per split such as `x_train` and `y_train`.

    Object arrays are rejected, because loading them would unpickle the file.
    """
    image_names = (options.image_column.lower(),) if options.image_column else _IMAGE_KEYS
    label_names = (options.label_column.lower(),) if options.label_column else _LABEL_KEYS
    try:
        with path.open("rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as archive:
            image_keys = _find_keys(path, archive.files, image_names, "data.image_column")
            label_keys = _find_keys(path, archive.files, label_names, "data.label_column")
            splits = [split for split in SPLITS if split in image_keys and split in label_keys]
            images, labels = ([archive[keys[split]] for split in splits] for keys in (image_keys, label_keys))
            class_key = next((key for key in _CLASS_NAME_KEYS if key in archive.files), None)
            class_names = archive[class_key].astype(str).ravel().tolist() if class_key else []
        image_counts = [len(array) for array in images]
        if not splits or image_counts != [len(array) for array in labels]:
            raise UserError(
                f"The arrays {format_name_list(image_keys.values())} and {format_name_list(label_keys.values())} of "
                f"{path} must have the same splits and lengths, "
                f"got {image_counts} and {[len(array) for array in labels]}."
            )
        all_images, all_labels = np.concatenate(images), np.concatenate(labels)
    except UserError:
        raise
    except (ValueError, TypeError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise UserError(f"Cannot read {path} as numeric or string arrays: {summarize_error(error)}") from error
    source = create_array_source(
        str(path), all_images, all_labels, np.repeat(splits, image_counts), class_names, options.label_type
    )
    evidence = [f"The {split} split is the arrays {image_keys[split]} and {label_keys[split]}." for split in splits]
    warnings = [f"Skipped {key}, which has no labels." for split, key in image_keys.items() if split not in splits]
    return source.add_evidence("npz", evidence, warnings)
