"""The report tables and plots of data-free merging."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from kd_jax import amalgamate
from kd_jax.report.plots import create_figure_spec, create_image_grid_spec

_MAX_LABELS, _IMAGES_PER_LABEL = 24, 12


def create_generator_figures(diagnosis: amalgamate.Diagnosis, labels: Sequence[str]) -> list[dict[str, Any]]:
    """Returns a grid of each label's highest-scoring generated images, and a chart of the label frequencies."""
    labels = list(labels[:_MAX_LABELS])
    top_indices = np.argsort(-diagnosis.logits, 0)[:_IMAGES_PER_LABEL, : len(labels)].T
    series = {"fraction": diagnosis.label_frequencies[: len(labels)]}
    return [
        create_image_grid_spec(
            "Generated images with the highest teacher logits, by label", diagnosis.images[top_indices], labels
        ),
        create_figure_spec("bars", "Fraction of generated images with each label", labels=labels, series=series),
    ]


def create_branch_table(losses: np.ndarray, branch_indices: Sequence[int]) -> dict[str, Any]:
    """Returns a table of the dual GAN's [num_blocks, num_teachers] converged losses and each teacher's branch block."""
    rows = [
        [f"teacher {index}", *(f"{loss:.4f}" for loss in teacher_losses), branch_index]
        for index, (teacher_losses, branch_index) in enumerate(zip(losses.T, branch_indices), 1)
    ]
    header = ["", *range(1, len(losses) + 1), "Branch"]
    return create_figure_spec("table", "Converged loss by block", header=header, rows=rows)
