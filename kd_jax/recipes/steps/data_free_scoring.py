"""The scores of the `data_free` recipe, on generated images and on real ones."""

from typing import Any

import numpy as np

from kd_jax import amalgamate, data, metrics, report, zoo
from kd_jax.amalgamate.diagnosis import compute_logits_with_and_without_gate
from kd_jax.recipes.recipe import RecipeResult
from kd_jax.recipes.steps import scoring
from kd_jax.report import data_free_figures

# Accurate default students agree on over 90% of the generated images.
_MIN_AGREEMENT = 0.7


def add_generated_image_scores(
    recipe_result: RecipeResult, images: np.ndarray, ensemble: amalgamate.Ensemble, student: zoo.Model
) -> list[dict[str, Any]]:
    """Adds the metrics of `amalgamate.diagnose` to `recipe_result`, and warnings of collapse and low agreement.

    Args:
        recipe_result: The result to update.
        images: [N, H, W, C] uint8 generated images that the student was not trained on.
        ensemble: The teachers.
        student: The trained student.

    Returns:
        The report's figure specs.
    """
    diagnosis = amalgamate.diagnose(images, ensemble, student)
    recipe_result.metrics |= {
        "agreement": diagnosis.agreement,
        "label_balance": diagnosis.balance,
        "diversity": diagnosis.diversity,
        "collapsed": bool(diagnosis.collapse),
    }
    if ensemble.multi_label:  # The agreement is an F1 score, to which a binomial interval does not apply.
        recipe_result.metrics["agreement_count"] = len(images)
    else:
        recipe_result.metrics |= metrics.summarize_proportion("agreement", diagnosis.agreement, len(images))
    recipe_result.headlines |= {"agreement on fresh samples": "agreement", "label balance": "label_balance"}
    if diagnosis.collapse:
        recipe_result.notes.append(
            f"WARNING: the generator collapsed to {diagnosis.collapse}; the student is unreliable."
        )
    if diagnosis.agreement < _MIN_AGREEMENT:
        recipe_result.notes.append(
            f"WARNING: the student's agreement with the teachers is {diagnosis.agreement:.0%} on generated images, and "
            "is probably lower on real ones. Increase train.steps, or provide real images in transfer.source."
        )
    return data_free_figures.create_generator_figures(diagnosis, ensemble.labels)


def add_real_image_scores(
    recipe_result: RecipeResult,
    test: data.Dataset,
    is_duplicate: np.ndarray,
    ensemble: amalgamate.Ensemble,
    student: zoo.Model,
) -> list[dict[str, Any]]:
    """Adds the test metrics of the teachers and the student to `recipe_result`.

    Args:
        recipe_result: The result to update.
        test: The N real images.
        is_duplicate: [N] booleans that mark duplicates of the teachers' training images.
        ensemble: The teachers. If they are calibrated, they are also scored without their gate.
        student: The trained student.

    Returns:
        The report's figure specs.
    """
    teacher_logits, uncalibrated_logits = compute_logits_with_and_without_gate(ensemble, test.images)
    student_logits = zoo.logits_of(student, test.images)
    predictions = [
        scoring.Predictions("teachers on real images", teacher_logits, "teacher_"),
        scoring.Predictions("student on real images", student_logits),
    ]
    if ensemble.gate:
        predictions.insert(0, scoring.Predictions("uncalibrated teachers", uncalibrated_logits, "uncalibrated_"))
    scores = scoring.score_predictions(test, predictions, is_duplicate)
    recipe_result.metrics = scores.metrics | recipe_result.metrics
    recipe_result.headlines |= scores.headlines
    recipe_result.notes += scores.notes
    return [
        report.create_per_class_chart({"teachers": teacher_logits, "student": student_logits}, test),
        *report.create_error_figures(student_logits, test),
    ]
