"""Image sources, the image cache, splits, batches, episodes and augmentation."""

from kd_jax.data.augment import AUGMENTATIONS, Augment, choose_augment, convert_to_float
from kd_jax.data.balancing import BalanceMode, is_imbalanced, should_balance
from kd_jax.data.batches import Batches, check_batch_size
from kd_jax.data.classes import choose_classes, remap_labels
from kd_jax.data.dataset import Dataset, Splits, group_indices_by_class
from kd_jax.data.domain_specs import parse_domain_specs
from kd_jax.data.duplicates import compute_duplicate_mask, find_disjoint_indices
from kd_jax.data.episodes import (
    ClassEpisodes,
    ClassIndex,
    Episode,
    EpisodeShape,
    Sinusoids,
    create_episode_batches,
    sample_episode_indices,
)
from kd_jax.data.flip_detection import FlipDecision, decide_flip
from kd_jax.data.image_cache import cache_decoded_images
from kd_jax.data.image_hashes import EMPTY_HASHES, compute_image_hashes, compute_training_hashes, match_image_hashes
from kd_jax.data.images import DEFAULT_IMAGE_SIZE, Geometry, choose_geometry, read_image, read_images_in_parallel
from kd_jax.data.lazy_array import ArrayOrLazy, LazyArray, concatenate_rows, open_npy, take_rows
from kd_jax.data.loading import get_evaluation_indices, load, select_evaluation_indices
from kd_jax.data.mask_episodes import MaskEpisodes
from kd_jax.data.mask_layout import has_mask_layout
from kd_jax.data.masks import MaskFormat, SegmentationSource, compute_class_presence, open_segmentation_source
from kd_jax.data.rotations import add_rotated_classes
from kd_jax.data.source import Source, find_images
from kd_jax.data.sources.arrays import create_array_source
from kd_jax.data.sources.detection import open_source, open_unlabelled
from kd_jax.data.sources.options import SourceOptions
from kd_jax.data.splits import SplitIndices, split_source
from kd_jax.data.summary import (
    SourceSummary,
    format_class_counts,
    format_source_summary,
    summarize_segmentation_source,
    summarize_source,
)

__all__ = [
    "AUGMENTATIONS",
    "DEFAULT_IMAGE_SIZE",
    "EMPTY_HASHES",
    "ArrayOrLazy",
    "Augment",
    "BalanceMode",
    "Batches",
    "ClassEpisodes",
    "ClassIndex",
    "Dataset",
    "Episode",
    "EpisodeShape",
    "FlipDecision",
    "Geometry",
    "LazyArray",
    "MaskEpisodes",
    "MaskFormat",
    "SegmentationSource",
    "Sinusoids",
    "Source",
    "SourceOptions",
    "SourceSummary",
    "SplitIndices",
    "Splits",
    "add_rotated_classes",
    "cache_decoded_images",
    "check_batch_size",
    "choose_augment",
    "choose_classes",
    "choose_geometry",
    "compute_class_presence",
    "compute_duplicate_mask",
    "compute_image_hashes",
    "compute_training_hashes",
    "concatenate_rows",
    "convert_to_float",
    "create_array_source",
    "create_episode_batches",
    "decide_flip",
    "find_disjoint_indices",
    "find_images",
    "format_class_counts",
    "format_source_summary",
    "get_evaluation_indices",
    "group_indices_by_class",
    "has_mask_layout",
    "is_imbalanced",
    "load",
    "match_image_hashes",
    "open_npy",
    "open_segmentation_source",
    "open_source",
    "open_unlabelled",
    "parse_domain_specs",
    "read_image",
    "read_images_in_parallel",
    "remap_labels",
    "sample_episode_indices",
    "select_evaluation_indices",
    "should_balance",
    "split_source",
    "summarize_segmentation_source",
    "summarize_source",
    "take_rows",
]
