"""Choosing the input size of a pretrained backbone for a source's images."""

import dataclasses

from kd_jax import data, zoo
from kd_jax.data.images import MAX_IMAGE_SIZE
from kd_jax.errors import UserError

_DEFAULT_SEGMENTATION_SIZE = 308
# The memory usage of attention is proportional to the fourth power of the image size.
_MAX_TRANSFORMER_IMAGE_SIZE = 896


def _get_patch_size(backbone: zoo.Model | None) -> int:
    """Returns a vision transformer's patch size in pixels, and 1 for any other network."""
    return getattr(backbone.module, "patch", 1) if backbone else 1


def _validate_image_size(image_size: int, backbone: zoo.Model | None) -> None:
    max_image_size = _MAX_TRANSFORMER_IMAGE_SIZE if _get_patch_size(backbone) > 1 else MAX_IMAGE_SIZE
    if not 0 <= image_size <= max_image_size:
        raise UserError(f"image_size must be in [1, {max_image_size}] pixels, or 0 for the default, got {image_size}.")


def _align_geometry_to_patches(geometry: data.Geometry, backbone: zoo.Model | None) -> data.Geometry:
    """Rounds down to whole patches; otherwise the feature maps would cover only a part of the image."""
    patch_size = _get_patch_size(backbone)
    height, width = (max(length // patch_size, 1) * patch_size for length in geometry.shape[:2])
    return dataclasses.replace(geometry, height=height, width=width)


def choose_classification_geometry(source: data.Source, backbone: zoo.Model, image_size: int = 0) -> data.Geometry:
    """Chooses a square input for a pretrained backbone.

    Args:
        source: The images, which determine the resize rule and the intensity range.
        backbone: The pretrained model.
        image_size: The height and width. With 0 it is the backbone's training size.
    """
    _validate_image_size(image_size, backbone)
    image_size = image_size or backbone.preprocessing.input_shape[0]
    return _align_geometry_to_patches(data.choose_geometry(source.get_encoded_image, len(source), image_size), backbone)


def choose_segmentation_geometry(source: data.Source, backbone: zoo.Model | None, image_size: int = 0) -> data.Geometry:
    """Chooses an input with the aspect ratio of the images, to which images and masks are stretched.

    Args:
        source: The images, which determine the aspect ratio and the intensity range.
        backbone: The pretrained model, or None for a new network.
        image_size: The input has about `image_size`² pixels. With 0, it has about 308².
    """
    _validate_image_size(image_size, backbone)
    image_size = image_size or _DEFAULT_SEGMENTATION_SIZE
    geometry = data.choose_geometry(source.get_encoded_image, len(source), resize="stretch", mean_size=image_size)
    return _align_geometry_to_patches(geometry, backbone)


def set_input_geometry(backbone: zoo.Model, geometry: data.Geometry) -> zoo.Model:
    """Returns `backbone` for uncropped images of `geometry`, with its own channel count and normalization."""
    geometry = dataclasses.replace(geometry, channels=backbone.preprocessing.geometry.channels)
    preprocessing = dataclasses.replace(backbone.preprocessing, geometry=geometry, crop=1.0)
    return dataclasses.replace(backbone, preprocessing=preprocessing)
