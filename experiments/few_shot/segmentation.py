"""Every segmenter on the four folds of the clothing classes. The 5-shot runs reuse the 1-shot runs' training."""

from kd_jax.meta import SEGMENTERS
from kd_jax.recipes import Sweep


def get_sweep(source="data/clothing"):
    """Returns the sweep over shots, segmenters and folds. `source` is a directory of images and masks."""
    grid = {"shots": (1, 5), "method": tuple(SEGMENTERS), "fold": range(4)}
    metrics = ("miou", "copy_mask_miou", "all_foreground_miou", "fb_iou", "copy_mask_fb_iou", "all_foreground_fb_iou")
    return Sweep(
        "few_shot_segmentation", {"data.source": source, "report": False}, grid=grid, seeds=(0,), metrics=metrics
    )
