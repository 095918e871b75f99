"""The test scores and figures of a distillation run: the student, baseline, candidates and teacher."""

import dataclasses
import functools
import logging
from typing import Any

import numpy as np

from kd_jax import data, distill, report, zoo
from kd_jax.recipes.recipe import RecipeResult
from kd_jax.recipes.steps import scoring
from kd_jax.recipes.steps.classifier_training import compute_size_mb
from kd_jax.recipes.steps.student_search import sample_probe_indices
from kd_jax.recipes.steps.students import Student
from kd_jax.recipes.steps.transfer_data import DistillationData
from kd_jax.report.costs import create_cost_table
from kd_jax.training.cross_validation import compute_probe_score

logger = logging.getLogger(__name__)


def _create_comparison_table(
    models: dict[str, zoo.Model],
    test_scores: dict[str, float],
    student: Student,
    teacher_outputs: distill.TeacherOutputs,
) -> dict[str, Any]:
    """Returns the cost table of `models`. If `student.candidates` is not empty, adds them and linear probe scores."""
    if not student.candidates:
        return create_cost_table(models, test_scores)
    labelled_set, class_count = teacher_outputs.transfer_sets[0], len(teacher_outputs.classes)
    indices = sample_probe_indices(labelled_set.labels, class_count)
    embedding, labels = labelled_set.outputs["embedding"][indices], labelled_set.labels[indices]
    probe_scores = {"teacher": compute_probe_score(embedding, labels, class_count)}
    candidate_models = {}
    for candidate in student.candidates:
        title = f"{candidate.name.removeprefix('timm/').partition('.')[0]}, {candidate.input_size} px"
        candidate_models[title], probe_scores[title] = candidate.model, candidate.score
    return create_cost_table(candidate_models | models, test_scores, probe_scores)


def _format_table(header: list[str], rows: list[list[str]]) -> str:
    """Returns aligned lines of text, with the first column left-aligned and the others right-aligned."""
    title_width, *column_widths = (max(map(len, column)) for column in zip(header, *rows))
    return "\n".join(
        "  ".join([title.ljust(title_width), *map(str.rjust, cells, column_widths)]).rstrip()
        for title, *cells in (header, *rows)
    )


def evaluate_distillation(
    recipe_result: RecipeResult,
    title: str,
    model: zoo.Model,
    splits: data.Splits,
    inputs: DistillationData,
    student: Student,
    baseline: zoo.Model | None,
    is_duplicate: np.ndarray,
) -> RecipeResult:
    """Scores the teacher, the baseline and `model` on the test split. Logs a comparison of any candidates.

    Args:
        recipe_result: The run's result without test scores.
        title: The printed name of `model`.
        model: The run's model, before any final fit.
        splits: The labelled images, decoded for `model`. The test split is not empty.
        inputs: The teacher and its outputs.
        student: The candidates of `student.model=auto`, if any.
        baseline: The student trained on the labels only.
        is_duplicate: [N] booleans that mark the test images that duplicate training images.

    Returns:
        A copy of `recipe_result` with the scores, their notes and the figures.
    """
    teacher_outputs = inputs.evaluation_outputs
    teacher_scores = distill.compute_teacher_scores(
        teacher_outputs, inputs.teacher_splits.test.images, inputs.stages, "teacher on test images"
    )
    models = {"teacher": teacher_outputs.teacher}
    predictions = [scoring.Predictions("teacher", teacher_scores, "teacher_")]
    if baseline:
        models["student alone"], logits = baseline, zoo.logits_of(baseline, inputs.splits.test.images)
        predictions.append(scoring.Predictions("student alone", logits, "baseline_"))
    models[title] = model
    logits = predictions[-1].scores if model is baseline else zoo.logits_of(model, splits.test.images)
    predictions.append(scoring.Predictions(title, logits))
    scores = scoring.score_predictions(splits.test, predictions, is_duplicate)
    metrics = scores.metrics | scoring.compute_validation_metrics(model, splits.val) | recipe_result.metrics
    test_scores = {model_title: metrics[metric_name] for model_title, metric_name in scores.headlines.items()}
    create_table = functools.cache(lambda: _create_comparison_table(models, test_scores, student, teacher_outputs))
    if student.candidates:
        logger.info(_format_table(create_table()["header"], create_table()["rows"]))
    return dataclasses.replace(
        recipe_result,
        metrics=metrics | {"size_megabytes": compute_size_mb(model)},
        headlines=scores.headlines,
        notes=recipe_result.notes + scores.notes,
        figures=lambda: [
            create_table(),
            report.create_per_class_chart(
                {model_predictions.title: model_predictions.scores for model_predictions in predictions}, splits.test
            ),
            *report.create_error_figures(logits, splits.test),
        ],
    )
