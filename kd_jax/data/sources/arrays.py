"""Sources whose images and labels are arrays in memory."""

from collections.abc import Sequence

import numpy as np

from kd_jax.data.source import Source
from kd_jax.errors import UserError
from kd_jax.fingerprint import compute_fingerprint


def _convert_to_channels_last(source_name: str, images: np.ndarray) -> np.ndarray:
    """Returns [N, H, W] or [N, H, W, 3 or 4] images."""
    if images.ndim == 4 and images.shape[3] not in (1, 3, 4) and images.shape[1] in (1, 3, 4):
        images = images.transpose(0, 2, 3, 1)
    if images.ndim == 4 and images.shape[3] == 1:
        images = images[..., 0]
    has_image_shape = images.ndim == 3 or (images.ndim == 4 and images.shape[3] in (3, 4))
    if not has_image_shape or not images.size or images.dtype.kind not in "buif":
        raise UserError(
            f"The images of {source_name} must be numbers of shape [N, H, W], [N, H, W, C] or [N, C, H, W] with C in "
            f"1, 3, 4, got {images.dtype} of shape {images.shape}."
        )
    return images


def _convert_labels(
    source_name: str, labels: np.ndarray, class_names: Sequence[str], label_type: str
) -> tuple[tuple[str, ...], np.ndarray]:
    """Returns the classes, and [N] class indices or [N, num_classes] multi-hot labels."""
    labels = labels[:, 0] if labels.ndim == 2 and labels.shape[1] == 1 else labels
    if labels.dtype.kind == "f":
        if len(invalid_labels := labels[~np.isfinite(labels) | (labels != np.round(labels))]):
            raise UserError(f"The labels of {source_name} must be integers or strings, got {invalid_labels[0]}.")
        labels = labels.astype(np.int64)
    if labels.ndim == 2 and labels.dtype.kind in "bui" and np.isin(labels, (0, 1)).all():
        classes = tuple(class_names) or tuple(map(str, range(labels.shape[1])))
        if len(classes) != labels.shape[1]:
            raise UserError(f"{source_name} has {len(classes)} class names for labels of shape {labels.shape}.")
        is_one_hot = (labels.sum(1) == 1).all()
        if label_type == "single" and not is_one_hot:
            raise UserError(f"data.label_type=single, but the labels of {source_name} are multi-hot.")
        if not is_one_hot or label_type == "multi":
            return classes, labels.astype(np.uint8)
        labels, class_names = labels.argmax(1), classes
    if labels.ndim != 1:
        raise UserError(
            f"The labels of {source_name} must have shape [N], or [N, C] with 0 and 1, got shape {labels.shape}."
        )
    unique_labels, class_indices = np.unique(labels, return_inverse=True)
    if class_names and labels.dtype.kind in "bui":
        if len(invalid_labels := unique_labels[(unique_labels < 0) | (unique_labels >= len(class_names))]):
            raise UserError(
                f"{source_name} has the label {invalid_labels[0]}, but only {len(class_names)} class names."
            )
        classes = tuple(class_names[int(label)] for label in unique_labels)
    else:
        classes = tuple(unique_labels.astype(str).tolist())
    return classes, np.eye(len(classes), dtype=np.uint8)[
        class_indices
    ] if label_type == "multi" else class_indices.astype(np.int32)


def create_array_source(
    source_name: str,
    images: np.ndarray,
    labels: np.ndarray,
    splits: np.ndarray | None = None,
    class_names: Sequence[str] = (),
    label_type: str = "auto",
) -> Source:
    """Creates a source from arrays.

    Args:
        source_name: The name of the source, for messages.
        images: [N, H, W], [N, H, W, C] or [N, C, H, W] images. The dtype may be any numeric one.
        labels: [N] or [N, 1] integers or strings, or [N, num_classes] one-hot or multi-hot labels.
        splits: [N] strings, each "train", "val" or "test". By default all are "train".
        class_names: The name of each integer label. By default a label's name is its value.
        label_type: "auto", "single" or "multi". See `SourceOptions`.
    """
    images = _convert_to_channels_last(source_name, np.asarray(images))
    classes, labels = _convert_labels(source_name, np.asarray(labels), list(class_names), label_type)
    splits = np.full(len(images), "train") if splits is None else np.asarray(splits)
    if not len(images) == len(labels) == len(splits):
        raise UserError(f"{source_name} has {len(images)} images, {len(labels)} labels and {len(splits)} split names.")
    return Source(
        source_name, classes, labels, splits, images.__getitem__, compute_fingerprint(images), layout="arrays"
    )


def read_digits() -> Source:
    """Reads scikit-learn's 1,797 handwritten digits of 8x8 pixels (Alpaydin and Kaynak, 1998)."""
    from sklearn.datasets import load_digits

    digits = load_digits()
    images = np.round(digits.images * 255 / 16).astype(np.uint8)
    return create_array_source("digits", images, digits.target).add_evidence(
        "digits", ["digits is a built-in dataset."]
    )
