"""Content hashes of images, which exclude duplicates of training images from validation and test sets."""

import contextlib
import hashlib
import io
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import ExifTags, Image, ImageOps

from kd_jax.data.image_cache import translate_cache_errors
from kd_jax.data.image_files import (
    EncodedImage,
    convert_to_opaque,
    get_image_name,
    get_oriented_size,
    is_high_depth,
    is_high_depth_array,
    open_image,
    read_high_depth_samples,
)
from kd_jax.data.images import read_images_in_parallel
from kd_jax.data.source import Source
from kd_jax.errors import UserError
from kd_jax.files import ensure_cache_entry, get_cache_directory

EMPTY_HASHES = np.zeros(0, np.uint64)

# Part of the cache key. Run directories store these hashes, so a change to them also disables their leak protection.
_HASH_VERSION = 2
# Larger lossy images are read at a reduced scale, and a full decode would take several times as long.
_MAX_DECODED_LOSSY_PIXELS = 2**19
_JPEG_FORMATS = ("JPEG", "MPO")
_LOSSY_FORMATS = (*_JPEG_FORMATS, "HEIF", "AVIF")
_JPEG_START_OF_SCAN = 0xDA
# The comment segment, and the application segments except APP14, which sets the colour transform.
_JPEG_METADATA_MARKERS = frozenset({*range(0xE0, 0xEE), 0xEF, 0xFE})


class _ImageRecord(NamedTuple):
    byte_hash: int
    content_hash: int
    size: tuple[int, ...] = ()
    is_decoded: bool = True


def compute_image_hashes(source: Source) -> np.ndarray:
    """Hashes each image's EXIF-oriented, full-size pixels, regardless of file format, colour mode and metadata.

    Lossy files (JPEG, HEIF, AVIF) of more than 2**19 pixels are the exception: their compressed data is hashed,
    in a JPEG without its metadata. They are decoded only if the source has a lossless image of the same size, and
    a lossless copy then gets the hash of the lossy file. Such a copy in another source is not recognized.

    Args:
        source: The images. A corrupt image gets its byte hash, and is reported when the source is decoded.

    Returns:
        [N] uint64 hashes, which are cached on disk.
    """
    return _load_hashes(source)[1]


def compute_byte_hashes(source: Source) -> np.ndarray:
    """Returns [N] uint64 hashes of the encoded bytes of each image, as `trained_on.npy` files hold them."""
    return _load_hashes(source)[0]


def compute_training_hashes(source: Source, indices: np.ndarray) -> np.ndarray:
    """Returns the sorted, distinct pixel and byte hashes of the images at `indices`, to store with a model."""
    return np.unique(_load_hashes(source)[:, indices])


def match_image_hashes(source: Source, hashes: np.ndarray) -> np.ndarray:
    """Finds the images that stored hashes refer to, and their copies.

    Args:
        source: The images to search.
        hashes: Any mixture of pixel hashes and byte hashes, such as the content of `trained_on.npy`.

    Returns:
        [N] booleans: whether the image, or another image of `source` with the same pixels, has a hash in `hashes`.
    """
    byte_hashes, pixel_hashes = _load_hashes(source)
    return np.isin(pixel_hashes, pixel_hashes[np.isin(byte_hashes, hashes) | np.isin(pixel_hashes, hashes)])


def _load_hashes(source: Source) -> np.ndarray:
    """Returns a [2, N] array of the byte hashes and the pixel hashes."""
    with translate_cache_errors(f"the image hashes of {source.name}"):
        path = get_cache_directory("image_hashes") / f"{source.content_hash}-{_HASH_VERSION}.npy"
        return np.load(ensure_cache_entry(path, lambda temporary_path: np.save(temporary_path, _hash_source(source))))


def _hash_source(source: Source) -> np.ndarray:
    records = read_images_in_parallel(lambda index: _hash_image(source.get_encoded_image(index)), range(len(source)))
    decoded_sizes = {record.size for record in records if record.is_decoded}
    candidate_indices = [
        index for index, record in enumerate(records) if not record.is_decoded and record.size in decoded_sizes
    ]
    pixel_hashes = [record.content_hash for record in records]
    content_hashes: dict[int, int] = {}
    for index, pixel_hash in zip(
        candidate_indices,
        read_images_in_parallel(lambda index: _hash_decoded_image(source.get_encoded_image(index)), candidate_indices),
    ):
        pixel_hashes[index] = pixel_hash
        content_hashes.setdefault(pixel_hash, records[index].content_hash)
    byte_hashes = [record.byte_hash for record in records]
    return np.array(
        [byte_hashes, [content_hashes.get(pixel_hash, pixel_hash) for pixel_hash in pixel_hashes]], np.uint64
    )


def _read_bytes(encoded_image: EncodedImage) -> bytes:
    if isinstance(encoded_image, np.ndarray):
        return encoded_image.tobytes()
    try:
        return encoded_image.read_bytes() if isinstance(encoded_image, Path) else encoded_image.read()
    except OSError as error:
        raise UserError(f"{get_image_name(encoded_image)} ({error.strerror})") from error


def _hash_image(encoded_image: EncodedImage) -> _ImageRecord:
    image_bytes = _read_bytes(encoded_image)
    byte_hash = _hash_bytes(image_bytes)
    if not isinstance(encoded_image, np.ndarray):
        encoded_image = io.BytesIO(image_bytes)
    with contextlib.suppress(UserError):
        if not is_high_depth_array(encoded_image):
            with open_image(encoded_image) as image:
                if image.format in _LOSSY_FORMATS and image.width * image.height > _MAX_DECODED_LOSSY_PIXELS:
                    content_hash = _hash_jpeg_data(image_bytes, image) if image.format in _JPEG_FORMATS else byte_hash
                    return _ImageRecord(byte_hash, content_hash, get_oriented_size(image), is_decoded=False)
                if not is_high_depth(image):
                    return _ImageRecord(byte_hash, _hash_pixels(image), image.size[::-1])
        samples = np.asarray(read_high_depth_samples(encoded_image), np.float64)
        return _ImageRecord(byte_hash, _hash_bytes(f"float{samples.shape}".encode(), samples.tobytes()))
    return _ImageRecord(byte_hash, byte_hash)


def _hash_decoded_image(encoded_image: EncodedImage) -> int:
    with open_image(encoded_image) as image:
        return _hash_pixels(image)


def _hash_pixels(image: Image.Image) -> int:
    """Applies the EXIF orientation in place, and hashes the image as opaque RGB."""
    ImageOps.exif_transpose(image, in_place=True)
    return _hash_bytes(f"rgb{image.size}".encode(), convert_to_opaque(image, "RGB").tobytes())


def _hash_jpeg_data(image_bytes: bytes, image: Image.Image) -> int:
    """Hashes the data that determines the decoded pixels of a JPEG: its EXIF orientation, tables and scans."""
    byte_strings = [f"jpeg{image.getexif().get(ExifTags.Base.Orientation, 1)}".encode()]
    offset = 2
    while (
        offset + 4 < len(image_bytes) and image_bytes[offset] == 0xFF and image_bytes[offset + 1] != _JPEG_START_OF_SCAN
    ):
        segment_end = offset + 2 + int.from_bytes(image_bytes[offset + 2 : offset + 4])
        if segment_end >= len(image_bytes):
            break
        if image_bytes[offset + 1] not in _JPEG_METADATA_MARKERS:
            byte_strings.append(image_bytes[offset:segment_end])
        offset = segment_end
    return _hash_bytes(*byte_strings, image_bytes[offset:])


def _hash_bytes(*byte_strings: bytes) -> int:
    digest = hashlib.sha256()
    for byte_string in byte_strings:
        digest.update(byte_string)
    return int.from_bytes(digest.digest()[:8], "little")
