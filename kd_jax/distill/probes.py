"""Baselines without a student: shallow classifiers on the teacher's embedding."""

import functools
from collections.abc import Callable

import jax
import numpy as np

from kd_jax import losses, zoo
from kd_jax.data import group_indices_by_class
from kd_jax.data.balancing import compute_example_weights
from kd_jax.distill.teacher_outputs import TeacherOutputs
from kd_jax.errors import UserError, get_option
from kd_jax.models import Probed

# L2-normalized [N, E] embeddings, [N] labels and num_classes
# -> [E, num_classes, vectors_per_class] weights and [num_classes] biases.
type _FitFunction = Callable[[np.ndarray, np.ndarray, int], tuple[np.ndarray, np.ndarray]]


def _fit_nearest_neighbour(
    embedding: np.ndarray, labels: np.ndarray, num_classes: int
) -> tuple[np.ndarray, np.ndarray]:
    class_indices = group_indices_by_class(labels, num_classes)
    max_class_size = max(map(len, class_indices))
    padded_indices = np.stack([np.resize(indices, max_class_size) for indices in class_indices])
    return 20 * embedding[padded_indices].transpose(2, 0, 1), np.zeros(num_classes)


def _fit_linear_classifier(
    embedding: np.ndarray, labels: np.ndarray, num_classes: int, *, is_logistic: bool, example_weight: float
) -> tuple[np.ndarray, np.ndarray]:
    from sklearn.linear_model import LogisticRegression
    from sklearn.svm import LinearSVC

    # Scaling to a total variance of 1 makes the regularization strength independent of the teacher.
    balancing_weights = compute_example_weights(labels, num_classes)
    compute_weighted_mean = functools.partial(np.average, axis=0, weights=balancing_weights.astype(embedding.dtype))
    mean = compute_weighted_mean(embedding)
    scale = 1 / max(compute_weighted_mean((embedding - mean) ** 2).sum(), 1e-12) ** 0.5
    classifier = LogisticRegression(max_iter=500) if is_logistic else LinearSVC(random_state=0)
    # A factor on all sample weights is equivalent to the parameter C, whose name differs between scikit-learn versions.
    classifier.fit((embedding - mean) * scale, labels, sample_weight=example_weight * balancing_weights)
    weights = classifier.coef_.T * scale
    biases = classifier.intercept_ - mean @ weights
    if num_classes == 2:  # For 2 classes, scikit-learn returns only the logit of the second class.
        weights, biases = weights * [0, 1], biases * [0, 1]
    return weights[..., None], biases


PROBES: dict[str, _FitFunction] = {
    "teacher_1nn": _fit_nearest_neighbour,
    "teacher_logistic": functools.partial(_fit_linear_classifier, is_logistic=True, example_weight=10.0),
    "teacher_svm": functools.partial(_fit_linear_classifier, is_logistic=False, example_weight=0.5),
}


def fit_probe(teacher_outputs: TeacherOutputs, probe_name: str) -> zoo.Model:
    """Fits a classifier to the teacher's L2-normalized embeddings of the labelled images.

    If the class sizes are unequal, the logistic and SVM probes give every class the same total weight.

    Args:
        teacher_outputs: The result of `study`, for single-label data.
        probe_name: A key of `PROBES`.

    Returns:
        The float32 teacher with that classifier as its head.
    """
    fit_function = get_option("probe", probe_name, PROBES)
    labelled_set, classes = teacher_outputs.transfer_sets[0], teacher_outputs.classes
    if labelled_set.labels.ndim == 2:
        raise UserError(f"{probe_name} requires one label per image, got labels of shape {labelled_set.labels.shape}.")
    embedding = np.asarray(jax.jit(losses.unit)(labelled_set.outputs["embedding"][:]))
    weights, biases = fit_function(embedding, labelled_set.labels, len(classes))
    vectors_per_class = weights.shape[2]
    head = {
        "kernel": weights.reshape(len(weights), -1).astype("float32"),
        "bias": biases.repeat(vectors_per_class).astype("float32"),
    }
    teacher = zoo.convert_for_inference(teacher_outputs.teacher)
    variables = {collection: {"backbone": layers} for collection, layers in teacher.variables.items() if layers}
    variables["params"] = variables.get("params", {}) | {"head": head}
    module = Probed(len(classes), backbone=teacher.module, rows=vectors_per_class)
    return zoo.Model(module, variables, teacher.preprocessing, classes)
