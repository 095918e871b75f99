"""Detecting how a mask file encodes its classes, and decoding it to class indices."""

import enum
from collections.abc import Mapping
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from kd_jax.constants import IGNORE_INDEX
from kd_jax.data.image_files import open_image
from kd_jax.errors import format_name_list

MASK_DECODER_VERSION = 2
"""Part of the cache key of decoded masks. Increment it whenever `read_mask` returns other values for any input."""

# Grey values at or above this threshold are white, or the anti-aliased edge of white, in a binary mask.
_MIN_WHITE_VALUE = 128
# If no entry of a grey palette exceeds this value, the grey values are the class indices.
_MAX_INDEX_GREY_VALUE = 63


class MaskEncoding(enum.StrEnum):
    """The encoding of the classes in a mask file. The value is a description for messages."""

    INDICES = "class indices"
    PALETTE_INDICES = "palette indices"
    BINARY = "foreground on black"
    ALPHA = "alpha channel"


def read_mask(
    path: Path,
    image_shape: tuple[int, ...],
    shape: tuple[int, ...],
    is_binary: bool,
    index_map: Mapping[int, int] | None = None,
) -> np.ndarray:
    """Reads a mask, applies its EXIF orientation, and resizes it by nearest-neighbour sampling.

    Args:
        path: The mask file.
        image_shape: The EXIF-oriented (height, width) of its image, which the mask must match.
        shape: The output (height, width).
        is_binary: As in `decode_mask`.
        index_map: Maps every permitted decoded value to its output value. None keeps the values.

    Returns:
        [height, width] uint8 class indices, with `IGNORE_INDEX` at ignored pixels.

    Raises:
        UserError: If the file is unreadable, has another size than its image, or holds invalid values.
    """
    with open_image(path) as image:
        image_size = tuple(image_shape[::-1])
        oriented_image = ImageOps.exif_transpose(image)
        # An editor may copy the photograph's orientation tag to a mask whose pixels are already rotated.
        if oriented_image.size == image_size:
            image = oriented_image
        if image.size != image_size:
            raise ValueError(f"its size is {oriented_image.size}, but its image's EXIF-oriented size is {image_size}")
        mask, _ = decode_mask(image, is_binary)
        if index_map is not None:
            mask_values = np.unique(mask)
            if unknown_values := [mask_value for mask_value in mask_values.tolist() if mask_value not in index_map]:
                raise ValueError(
                    f"its values {format_name_list(unknown_values, 5)} are not in classes.txt, "
                    "data.background_index or data.ignore_index"
                )
            class_indices = np.array([index_map[mask_value] for mask_value in mask_values.tolist()], np.uint8)
            mask = class_indices[np.searchsorted(mask_values, mask)]
        if mask.max() > IGNORE_INDEX:
            raise ValueError(f"class indices must be below {IGNORE_INDEX}, got {mask.max()}")
        return np.asarray(Image.fromarray(mask.astype(np.uint8)).resize((shape[1], shape[0]), Image.Resampling.NEAREST))


def decode_mask(image: Image.Image, is_binary: bool) -> tuple[np.ndarray, MaskEncoding]:
    """Detects the encoding of a mask, and decodes it.

    Args:
        image: The open mask.
        is_binary: Whether the mask has one foreground class. The foreground may then also be white or one colour on
            black, or the opaque region of an alpha channel, and every class index above 0 becomes 1.

    Returns:
        The [H, W] values, and the encoding.

    Raises:
        ValueError: If the mask is colour-coded, or is an alpha channel although `is_binary` is false.
    """
    if image.mode == "P" and _has_class_palette(image, is_binary):
        pixel_values, encoding = np.asarray(image), MaskEncoding.PALETTE_INDICES
    else:
        if image.mode in ("P", "PA", "LA"):
            image = image.convert("RGBA")
        pixel_values, encoding = np.asarray(image), MaskEncoding.INDICES
        if image.mode == "RGBA" and _is_alpha_mask(pixel_values, is_binary):
            if not is_binary:
                raise ValueError("its alpha channel marks one object, but class indices are expected")
            return _binarize_values(pixel_values[..., 3]), MaskEncoding.ALPHA
        if pixel_values.ndim == 3:
            if (pixel_values[..., :3] != pixel_values[..., :1]).any():
                return _decode_single_color(pixel_values[..., :3], is_binary), MaskEncoding.BINARY
            pixel_values = pixel_values[..., 0]
    if not is_binary:
        return pixel_values, encoding
    if _has_class_indices(pixel_values):
        return np.where(pixel_values == IGNORE_INDEX, IGNORE_INDEX, pixel_values > 0).astype(np.uint8), encoding
    return _binarize_values(pixel_values), MaskEncoding.BINARY


def _binarize_values(pixel_values: np.ndarray) -> np.ndarray:
    return (pixel_values > pixel_values.max() / 2).astype(np.uint8)


def _has_class_palette(image: Image.Image, is_binary: bool) -> bool:
    """Returns whether the palette indices are the classes. Otherwise an encoder assigned them to the colours."""
    palette = np.array(image.getpalette() or [0, 0, 0]).reshape(-1, 3)
    is_grey = (palette == palette[:, :1]).all()
    if not is_binary:
        return not (is_grey and 0 < palette[palette != IGNORE_INDEX].max(initial=0) <= _MAX_INDEX_GREY_VALUE)
    if is_grey:
        return False
    colors = [color for _, color in image.convert("RGBA").getcolors() or ()]
    has_background_color = any(color[3] == 0 or color[:3] == (0, 0, 0) for color in colors)  # type: ignore[index]
    return not (len(colors) == 2 and has_background_color and not image.histogram()[IGNORE_INDEX])


def _is_alpha_mask(pixels: np.ndarray, is_binary: bool) -> bool:
    """Returns whether the alpha channel of [H, W, 4] pixels is the mask, rather than their colours."""
    colors, alpha = pixels[..., :3], pixels[..., 3]
    if alpha.min() == alpha.max():
        return is_binary and not alpha.any() and bool((colors == colors[0, 0]).all())
    if not is_binary:
        return bool((colors == colors[0, 0]).all())
    # The opaque pixels are themselves a mask if they have a black background and few other values.
    pixel_counts = np.bincount(colors[_binarize_values(alpha) > 0].max(-1))
    pixel_fractions = pixel_counts / pixel_counts.sum()
    return not (0.05 < pixel_fractions[0] < 1 and np.sort(pixel_fractions)[-4:].sum() > 0.9)


def _decode_single_color(pixels: np.ndarray, is_binary: bool) -> np.ndarray:
    is_foreground = pixels.any(-1)
    foreground_colors = pixels[is_foreground]
    if not is_binary or (foreground_colors != foreground_colors[0]).any():
        example_color = foreground_colors[np.ptp(foreground_colors, axis=-1).argmax()]
        raise ValueError(f"a mask must contain class indices, not colours such as {tuple(example_color.tolist())}")
    return is_foreground.astype(np.uint8)


def _has_class_indices(pixel_values: np.ndarray) -> bool:
    """Returns whether the foreground is small class indices, with 255 for ignored pixels, rather than white."""
    if pixel_values.dtype.kind == "f" and (pixel_values % 1).any():
        return False
    is_index, is_white = (pixel_values > 0) & (pixel_values < _MIN_WHITE_VALUE), pixel_values >= _MIN_WHITE_VALUE
    if not is_white.any() or _is_noise(is_white, is_index):
        return True
    return bool((pixel_values[is_white] == IGNORE_INDEX).all()) and not _is_noise(is_index, is_white)


def _is_noise(region: np.ndarray, other_region: np.ndarray) -> bool:
    """Returns whether `region` is negligible relative to `other_region`, or is small and has no solid 2x2 block."""
    pixel_count, other_pixel_count = region.sum(), other_region.sum()
    has_2x2_block = (region[1:, 1:] & region[1:, :-1] & region[:-1, 1:] & region[:-1, :-1]).any()
    return bool(pixel_count < (0.001 if has_2x2_block else 0.1) * other_pixel_count)
