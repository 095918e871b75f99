"""The report plots of few-shot classification, regression and segmentation."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from kd_jax import data, meta, metrics
from kd_jax.report.plots import create_figure_spec, create_image_grid_spec

_CURVE_STEPS = (0, 1, 2, 5, 10)
_SINUSOID_COUNT, _OVERLAY_EPISODE_COUNT = 3, 6


def create_accuracy_chart(method: str, accuracy: float, half_width: float) -> dict[str, Any]:
    """Returns the specification of one bar with an error bar.

    Args:
        method: The bar's label.
        accuracy: The mean accuracy, as a fraction.
        half_width: The half-width of its 95% confidence interval.
    """
    bar_fields = {"series": {"": [accuracy]}, "errors": {"": [half_width]}}
    return create_figure_spec("bars", "Accuracy, with its 95% interval", labels=[method], **bar_fields)


def create_inner_step_plots(
    method: str, learner: meta.Learner, metric_name: str, evaluate: Callable[[meta.Learner], np.ndarray]
) -> list[dict[str, Any]]:
    """Returns a plot of `evaluate`'s per-episode metric against the inner step count, or [] without an inner loop.

    Args:
        method: The few-shot method's name.
        learner: The trained learner.
        metric_name: The title of the panel.
        evaluate: Maps a learner to the metric's [E] values, one per episode.
    """
    if not meta.has_inner_loop(method):
        return []
    step_metrics = [evaluate(meta.set_inner_steps(learner, step_count)) for step_count in _CURVE_STEPS]
    means, half_widths = zip(*map(metrics.mean_interval, step_metrics))
    series = {metric_name: {"x": _CURVE_STEPS, "y": means, "band": half_widths}}
    panel = {"title": metric_name, "x_label": "inner steps", "series": series}
    return [create_figure_spec("lines", "By number of inner steps", panels=[panel])]


def create_sinusoid_plot(learner: meta.Learner, shape: data.EpisodeShape, seed: int) -> dict[str, Any]:
    """Returns plots of the support points, the target function and the prediction for the first test tasks.

    Args:
        learner: A trained regressor.
        shape: The numbers of support points and query points.
        seed: Seeds the sampling of the tasks.
    """
    episodes, sampled_predictions = meta.fit_sinusoids(learner, shape, _SINUSOID_COUNT, seed)
    panels = []
    tasks = zip(*(array[..., 0] for array in (*episodes, sampled_predictions)))
    for index, (support_x, support_y, query_x, query_y, task_samples) in enumerate(tasks, 1):
        sort_indices = np.argsort(query_x)
        mean, std = task_samples.mean(0)[sort_indices], task_samples.std(0)[sort_indices]
        series = {
            "ground truth": {"x": query_x[sort_indices], "y": query_y[sort_indices]},
            "prediction ± 2 std": {"x": query_x[sort_indices], "y": mean, "band": 2 * std},
            "support": {"x": support_x, "y": support_y, "dots": True},
        }
        panels.append({"title": f"task {index}", "x_label": "x", "series": series})
    return create_figure_spec("lines", "Fits", panels=panels)


def create_mask_overlays(
    learner: meta.Learner, episodes: data.MaskEpisodes, class_names: Sequence[str], shots: int
) -> dict[str, Any]:
    """Returns a grid of test episodes, with the support, ground-truth and predicted masks overlaid on the images.

    Args:
        learner: A trained segmenter.
        episodes: The test images and masks to sample from.
        class_names: The names of the classes of `episodes`.
        shots: The number of support images per episode. The first is shown.
    """
    predictions = meta.solve_all(learner, episodes, data.EpisodeShape(1, shots, 1), _OVERLAY_EPISODE_COUNT)
    support_images, query_images = (episodes.inputs[predictions.indices[:, 0, index]] for index in (0, -1))
    target_masks = predictions.query_targets[:, 0] == 1
    overlay_rows = {
        "support": (support_images, predictions.support_targets[:, 0] == 1),
        "query": (query_images, np.zeros_like(target_masks)),
        "ground truth": (query_images, target_masks),
        "prediction": (
            query_images,
            meta.convert_logits_to_masks(predictions.predictions[:, 0], target_masks.shape[1:]),
        ),
    }
    tint = np.array([127, 0, 60], np.uint8)
    overlays = np.stack([np.where(mask[..., None], image // 2 + tint, image) for image, mask in overlay_rows.values()])
    return create_image_grid_spec(
        "Test episodes", overlays, list(overlay_rows), [class_names[index] for index in predictions.classes[:, 0]]
    )
