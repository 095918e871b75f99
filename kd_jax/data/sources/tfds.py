"""Sources from the TFDS catalog, such as `cifar100`, `caltech_birds2011`, `voc/2007` and `coco/2014`."""

import functools
import io
import operator
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from kd_jax.data.source import Source, hash_file_metadata
from kd_jax.data.sources.options import SourceOptions
from kd_jax.data.sources.split_names import SPLIT_NAMES
from kd_jax.data.sources.tfrecord import TfRecordReader
from kd_jax.errors import UserError, format_name_list, import_extra, summarize_error
from kd_jax.files import ensure_cache_entry, get_cache_directory
from kd_jax.fingerprint import compute_fingerprint

# In order of preference. The PASCAL VOC protocol does not count objects that are marked as difficult.
_LABEL_FEATURES = ("label", "labels_no_difficult", "labels", "objects/label")
_UNLABELLED_SPLITS = ("unlabelled", "unlabeled")

type _ExampleReader = Callable[[int], Any]


def _prepare_builder(dataset_name: str) -> Any:
    """Returns the builder of an existing copy in any file format, or else prepares a copy as ArrayRecord."""
    import tensorflow_datasets as tfds

    try:
        builder = tfds.builder(dataset_name, try_gcs=False)
        if builder.is_prepared():
            return builder
        builder = tfds.builder(dataset_name, file_format="array_record", try_gcs=False)
    except tfds.core.DatasetNotFoundError as error:
        raise UserError(f"{dataset_name} is neither a path that exists nor a TFDS dataset.") from error
    except (ValueError, TypeError) as error:
        raise UserError(
            f"{dataset_name} is not a path that exists, and TFDS reports: {summarize_error(error)}"
        ) from error
    except ImportError:
        import_extra("tensorflow", "tensorflow")
        raise
    import_extra("tensorflow", "tensorflow")
    builder.download_and_prepare(download_config=tfds.download.DownloadConfig(try_download_gcs=False))
    return builder


def _open_split(builder: Any, split: str) -> _ExampleReader:
    """Returns a function from an index to that example, whose image features are left encoded."""
    import tensorflow_datasets as tfds

    features = builder.info.features
    image_keys = [key for key, feature in features.items() if isinstance(feature, tfds.features.Image)]
    decoders = {key: tfds.decode.SkipDecoding() for key in image_keys}
    if builder.info.file_format not in (None, tfds.core.FileFormat.TFRECORD):
        return builder.as_data_source(split, decoders=decoders).__getitem__
    records = TfRecordReader(map(Path, builder.info.splits[split].filepaths))
    return lambda index: features.deserialize_example_np(records[index], decoders=decoders)


def _get_nested_value(tree: Any, key: str) -> Any:
    return functools.reduce(operator.getitem, key.split("/"), tree)


def _find_label_feature(dataset_name: str, features: Any, options: SourceOptions) -> str:
    """Returns the key of the label feature. Nested keys are joined by "/"."""
    for key in (options.label_column,) if options.label_column else _LABEL_FEATURES:
        try:
            _get_nested_value(features, key)
        except KeyError, TypeError:
            continue
        return key
    raise UserError(
        f"The TFDS dataset {dataset_name} has no feature {options.label_column or 'label'!r}. "
        f"Set data.label_column to one of {format_name_list(features.keys())}."
    )


def _read_feature(builder: Any, split: str, key: str, convert: Callable[[Any], Any] = np.asarray) -> np.ndarray:
    """Returns `convert` of one feature for every example of a split. The result is cached on disk."""

    def write_feature(path: Path) -> None:
        read_example, example_count = _open_split(builder, split), builder.info.splits[split].num_examples
        np.save(
            path, np.array([convert(_get_nested_value(read_example(index), key)) for index in range(example_count)])
        )

    cache_key = compute_fingerprint(hash_file_metadata(sorted(builder.data_path.iterdir())), split, key)
    return np.load(ensure_cache_entry(get_cache_directory("labels") / f"{cache_key}.npy", write_feature))


def _decode_text(feature_value: Any) -> str:
    return feature_value.decode() if isinstance(feature_value, bytes) else str(feature_value)


def _read_labels(dataset_name: str, builder: Any, key: str) -> tuple[tuple[str, ...], dict[str, np.ndarray]]:
    """Returns the classes, and the labels of each train, validation or test split whose labels are not withheld."""
    import tensorflow_datasets as tfds

    features = builder.info.features
    feature = _get_nested_value(features, key)
    splits = [split for split in builder.info.splits if split in SPLIT_NAMES]
    is_sequence = isinstance(features[key.partition("/")[0]], tfds.features.Sequence)
    if not hasattr(feature, "names"):
        if is_sequence or getattr(feature, "shape", None) != ():
            raise UserError(
                f"The feature {key!r} of {dataset_name} is not a class label. Choose one with data.label_column."
            )
        label_names = {split: _read_feature(builder, split, key, _decode_text).tolist() for split in splits}
        classes = tuple(sorted({class_name for split in splits for class_name in label_names[split]}))
        class_indices = {class_name: index for index, class_name in enumerate(classes)}
        return classes, {
            split: np.array([class_indices[class_name] for class_name in label_names[split]], np.int32)
            for split in splits
        }
    classes = tuple(feature.names)
    if is_sequence:
        labels = {
            split: _read_feature(builder, split, key, lambda indices: np.isin(np.arange(len(classes)), indices))
            for split in splits
        }
        return classes, {
            split: split_labels.astype(np.uint8) for split, split_labels in labels.items() if split_labels.any()
        }
    labels = {split: _read_feature(builder, split, key).astype(np.int32) for split in splits}
    labels = {split: split_labels for split, split_labels in labels.items() if (split_labels >= 0).all()}
    if f"{key}_name" in features and all(class_name.isdecimal() for class_name in classes):
        names_by_index: dict[int, str] = {}
        for split, split_labels in labels.items():
            names_by_index |= zip(
                split_labels.tolist(), _read_feature(builder, split, f"{key}_name", _decode_text).tolist()
            )
        classes = tuple(names_by_index.get(index, class_name) for index, class_name in enumerate(classes))
    return classes, labels


def _convert_omniglot_name(class_name: str) -> str:
    """Converts TFDS's "Greek_0" to the directory layout's "Greek/character01", which published splits use."""
    alphabet, _, character_index = class_name.rpartition("_")
    return f"{alphabet}/character{int(character_index) + 1:02}"


def _open_images(dataset_name: str, builder: Any, splits: list[str]) -> tuple[Callable[[int], io.BytesIO], str]:
    """Returns a function from an index into the concatenated `splits` to its encoded image, and their content hash."""
    if "image" not in builder.info.features:
        feature_names = format_name_list(builder.info.features.keys())
        raise UserError(f"The TFDS dataset {dataset_name} has no `image` feature; its features are {feature_names}.")
    readers = [_open_split(builder, split) for split in splits]
    split_offsets = np.cumsum([0, *(builder.info.splits[split].num_examples for split in splits)])

    def get_image(index: int) -> io.BytesIO:
        split_index = int(np.searchsorted(split_offsets, index, "right")) - 1
        return io.BytesIO(readers[split_index](int(index - split_offsets[split_index]))["image"])

    return get_image, compute_fingerprint(hash_file_metadata(sorted(builder.data_path.iterdir())), splits)


def read_tfds_source(dataset_name: str, options: SourceOptions) -> Source:
    """Reads the labelled train, validation and test splits of a TFDS dataset."""
    builder = _prepare_builder(dataset_name)
    key = _find_label_feature(dataset_name, builder.info.features, options)
    classes, labels = _read_labels(dataset_name, builder, key)
    if not labels:
        raise UserError(
            f"The TFDS dataset {dataset_name} has no labelled train, validation or test split; "
            f"its splits are {format_name_list(builder.info.splits)}."
        )
    splits = np.concatenate([np.full(len(split_labels), SPLIT_NAMES[split]) for split, split_labels in labels.items()])
    evidence = [f"The labels are the feature {key!r} of the TFDS splits {format_name_list(labels)}."]
    if unused_splits := [split for split in builder.info.splits if split not in labels]:
        evidence.append(f"Unused splits: {format_name_list(unused_splits)}.")
    if key == "label" and "alphabet_char_id" in builder.info.features:
        classes, splits = tuple(map(_convert_omniglot_name, classes)), np.full(len(splits), "train")
        evidence.append("Omniglot's train and test splits contain different classes, so they are read as one split.")
    get_image, content_hash = _open_images(dataset_name, builder, list(labels))
    source = Source(dataset_name, classes, np.concatenate(list(labels.values())), splits, get_image, content_hash)
    return source.add_evidence("tfds", evidence)


def read_unlabelled_tfds_source(dataset_name: str) -> Source:
    """Reads the images of a TFDS dataset without labels. An `unlabelled` split, as in `stl10`, counts as "train"."""
    builder = _prepare_builder(dataset_name)
    split_names = SPLIT_NAMES | dict.fromkeys(_UNLABELLED_SPLITS, "train")
    image_counts = {split: info.num_examples for split, info in builder.info.splits.items() if split in split_names}
    if not image_counts:
        raise UserError(
            f"The TFDS dataset {dataset_name} has no train, validation, test or unlabelled split; "
            f"its splits are {format_name_list(builder.info.splits)}."
        )
    splits = np.repeat([split_names[split] for split in image_counts], list(image_counts.values()))
    get_image, content_hash = _open_images(dataset_name, builder, list(image_counts))
    return Source(dataset_name, ("",), np.zeros(len(splits), np.int32), splits, get_image, content_hash, layout="tfds")
