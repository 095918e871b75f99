"""Fixed image features that are sensitive to the left-right orientation of a shape of any colour at any position."""

import numpy as np
from PIL import Image

THUMBNAIL_SIZE = 32
_GRID_SIZE = 4
_CORRELATION_DISTANCES = (1, 2, 3)
# A horizontal flip exchanges the two diagonal maps of `_compute_orientation_maps`.
_MIRRORED_ORIENTATIONS = [0, 3, 2, 1]
# The variance, as a fraction of the total, below which a colour direction is treated as noise and is not amplified.
_MIN_COLOUR_VARIANCE_FRACTION = 0.005
# The exponent of the squared gradient magnitude. It is below 0.5, so that a few strong edges do not dominate.
_ENERGY_EXPONENT = 0.4


def create_thumbnails(images: np.ndarray) -> np.ndarray:
    """Stretches [N, H, W, C] uint8 images of 1 or 3 channels to [N, 32, 32, C]."""
    output_size = (THUMBNAIL_SIZE, THUMBNAIL_SIZE)
    if images.shape[1:3] == output_size:
        return images
    thumbnails = [
        np.asarray(Image.fromarray(image).resize(output_size, Image.Resampling.BILINEAR))
        for image in (images[..., 0] if images.shape[-1] == 1 else images)
    ]
    return np.stack(thumbnails).reshape(len(images), *output_size, -1)


def compute_flip_features(thumbnails: np.ndarray) -> np.ndarray:
    """Computes coarsely pooled colours and edge orientations, and the translation-invariant correlations of the latter.

    Args:
        thumbnails: [N, 32, 32, C] uint8 images.

    Returns:
        [2, N, D] float32 features: of the images, and of their mirror images.
    """
    channels = np.ascontiguousarray(thumbnails.transpose(0, 3, 1, 2), np.float32) / 255
    orientation_maps = _compute_orientation_maps(channels)
    colours = _pool_feature_maps(channels, _GRID_SIZE)
    mirrored_orientation_maps = orientation_maps[:, _MIRRORED_ORIENTATIONS, :, ::-1]
    return np.stack(
        [
            _compute_feature_vectors(orientation_maps, colours),
            _compute_feature_vectors(mirrored_orientation_maps, colours[..., ::-1]),
        ]
    )


def _pool_feature_maps(feature_maps: np.ndarray, output_size: int) -> np.ndarray:
    """Halves [..., H, H] feature maps by average pooling until H is `output_size`."""
    while feature_maps.shape[-1] > output_size:
        row_sums = feature_maps[..., ::2, :] + feature_maps[..., 1::2, :]
        feature_maps = (row_sums[..., ::2] + row_sums[..., 1::2]) / 4
    return feature_maps


def _compute_whitened_gradients(channels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns the x and y Sobel gradients of [N, C, H, W] images, with each image's channels decorrelated.

    Most edges of a photograph change its brightness. Whitening prevents them from dominating the hue edges.
    """
    padded_channels = np.pad(channels, ((0, 0), (0, 0), (1, 1), (1, 1)), "edge")
    x_difference, y_difference = (
        padded_channels[..., 2:] - padded_channels[..., :-2],
        padded_channels[..., 2:, :] - padded_channels[..., :-2, :],
    )
    dx = x_difference[..., :-2, :] + 2 * x_difference[..., 1:-1, :] + x_difference[..., 2:, :]
    dy = y_difference[..., :-2] + 2 * y_difference[..., 1:-1] + y_difference[..., 2:]
    gradients = np.stack([dx, dy], 2)
    flat_gradients = gradients.reshape(*channels.shape[:2], -1)
    covariances = flat_gradients @ flat_gradients.mT
    ridge_terms = _MIN_COLOUR_VARIANCE_FRACTION * np.linalg.trace(covariances) + 1e-6
    covariances += ridge_terms[:, None, None] * np.eye(channels.shape[1], dtype=np.float32)
    whitened_gradients = (np.linalg.inv(np.linalg.cholesky(covariances)) @ flat_gradients).reshape(gradients.shape)
    return whitened_gradients[:, :, 0], whitened_gradients[:, :, 1]


def _compute_orientation_maps(channels: np.ndarray) -> np.ndarray:
    """Maps [N, C, 32, 32] to [N, 4, 16, 16]: the standardized edge strength at 0, 45, 90 and 135 degrees."""
    dx, dy = _compute_whitened_gradients(channels)
    # The structure tensor has the same sign for a shape of any colour on any background.
    xx, yy, xy = (np.einsum("nchw,nchw->nhw", *gradient_pair) for gradient_pair in ((dx, dx), (dy, dy), (dx, dy)))
    energy = xx + yy + 1e-9
    # The cosine and sine of twice the edge angle.
    cosine, sine = (xx - yy) / energy, 2 * xy / energy
    feature_maps = np.square(np.stack([cosine, sine, -cosine, -sine], 1).clip(0)) * (energy**_ENERGY_EXPONENT)[:, None]
    feature_maps = _pool_feature_maps(feature_maps, THUMBNAIL_SIZE // 2)
    feature_maps -= feature_maps.mean((2, 3), keepdims=True)
    return feature_maps / (np.sqrt(np.square(feature_maps).mean((1, 2, 3), keepdims=True)) + 1e-6)


def _compute_feature_vectors(feature_maps: np.ndarray, colours: np.ndarray) -> np.ndarray:
    image_count, feature_map_count = feature_maps.shape[:2]
    # With zero padding at the end of each row, a 2-D offset is an offset in the flattened map.
    padded_feature_maps = np.pad(feature_maps, ((0, 0), (0, 0), (0, 0), (0, max(_CORRELATION_DISTANCES))))
    width, flat_feature_maps = (
        padded_feature_maps.shape[-1],
        padded_feature_maps.reshape(image_count, feature_map_count, -1),
    )
    offsets = [distance * stride for distance in _CORRELATION_DISTANCES for stride in (1, width - 1, width, width + 1)]
    correlations = [flat_feature_maps[..., :-offset] @ flat_feature_maps[..., offset:].mT for offset in offsets]
    feature_groups = (colours, _pool_feature_maps(feature_maps, _GRID_SIZE), *correlations)
    return np.concatenate([feature_group.reshape(image_count, -1) for feature_group in feature_groups], 1)
