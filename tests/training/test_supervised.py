import jax
import numpy as np
import pytest
from scipy.special import log_softmax

from kd_jax import data, training, zoo
from kd_jax.fingerprint import compute_fingerprint
from kd_jax.training.supervised import compute_label_loss


def test_score_counts_the_last_partial_batch_exactly(teacher, digits):
    logits = jax.jit(lambda model, images: model(images).logits)(teacher, digits.test.images)
    expected = np.mean(np.argmax(logits, 1) == digits.test.labels)
    assert training.score(teacher, digits.test)["accuracy"] == expected
    assert expected > 0.85


def test_mixup_loss_uses_the_augmented_mixed_images_and_soft_labels(create_model, digits):
    model, key = create_model(), jax.random.key(1)
    images, labels = digits.train.images[::40], digits.train.labels[::40]
    task = training.SupervisedTask(
        training.Plan(optimizer="sgd"), data.Augment(function=lambda images, _: 1 - images, mixup=1.0)
    )

    @jax.jit
    def compute_loss_and_reference():
        _, metrics = task.step(task.init(model, key), model, (images, labels), key)
        mixed_images, targets = data.Augment(mixup=1.0).mix(
            1 - images / 255, np.eye(10, dtype=np.float32)[labels], jax.random.split(key)[0]
        )
        return metrics["loss"], model.train(mixed_images, key)[0].logits, targets

    loss, logits, targets = jax.device_get(compute_loss_and_reference())
    assert targets.max(1).min() < 0.9
    assert loss == pytest.approx(-(targets * log_softmax(logits, 1)).sum(1).mean(), rel=1e-4)


@pytest.mark.parametrize("labels", [np.array([0, 2]), np.array([[0.7, 0.3, 0], [0, 0, 1]])])
def test_adjusted_loss_matches_balanced_softmax_with_prior_smoothing(labels):
    logits, prior = np.array([[1.0, -2.0, 0.5], [0.0, 3.0, 1.0]]), (0.7, 0.2, 0.1)
    probabilities = prior * np.exp(logits) / (np.exp(logits) @ prior)[:, None]
    targets = 0.8 * (labels if labels.ndim == 2 else np.eye(3)[labels]) + 0.2 * np.array(prior)
    loss = compute_label_loss(logits, labels, multi_label=False, smoothing=0.2, class_prior=prior)
    assert loss == pytest.approx(-(targets * np.log(probabilities)).sum(1).mean(), rel=1e-5)


def select_class_sizes(dataset, class_sizes):
    indices_by_class = data.group_indices_by_class(dataset.labels, len(class_sizes))
    return dataset.take(
        np.concatenate([class_indices[:class_size] for class_indices, class_size in zip(indices_by_class, class_sizes)])
    )


def test_default_balancing_increases_recall_of_rare_classes(create_model, digits):
    train, is_rare = select_class_sizes(digits.train, [30] * 7 + [1] * 3), digits.test.labels >= 7
    plan = training.Plan(steps=120, batch_size=32, optimizer="adamw", learning_rate=0.02)

    def compute_recalls(**options):
        model = training.train_classifier(create_model("small_8"), train, plan=plan, smoothing=0.1, **options)
        is_correct = zoo.logits_of(model, digits.test.images).argmax(1) == digits.test.labels
        return is_correct[is_rare].mean(), is_correct[~is_rare].mean()

    (rare_recall, common_recall), (unbalanced_rare_recall, _) = compute_recalls(), compute_recalls(balance=False)
    assert rare_recall > unbalanced_rare_recall + 0.15
    assert common_recall > 0.8


class FingerprintingStages:
    """Records the fingerprint of everything that determines a stage's result, instead of training."""

    def __init__(self):
        self.fingerprints = []

    def train(self, name, task, model, batches, **options):
        self.fingerprints.append(compute_fingerprint(task, model, batches))
        return model.variables


@pytest.mark.parametrize(("smallest_class_size", "multi_label"), [(30, False), (21, False), (1, True)])
def test_default_balancing_leaves_nearly_balanced_and_multi_label_training_unchanged(
    create_model, digits, smallest_class_size, multi_label
):
    train = select_class_sizes(digits.train, [30] * 9 + [smallest_class_size])
    if multi_label:
        train = data.Dataset(train.images, np.eye(10, dtype=np.uint8)[train.labels], train.classes)
    model, stages = create_model(multi_label=multi_label), FingerprintingStages()
    training.train_classifier(model, train, stages=stages)
    expected_task, expected_batches = (
        training.SupervisedTask(training.Plan()),
        data.Batches((train.images, train.labels), 64),
    )
    assert stages.fingerprints == [compute_fingerprint(expected_task, model.drop_class_names(), expected_batches)]


def test_validation_logs_balanced_accuracy_for_imbalanced_classes(teacher, digits):
    # The model classifies nine images of class 0 correctly, and the only image of class 1 incorrectly.
    predictions = zoo.logits_of(teacher, digits.train.images).argmax(1)
    val = data.Dataset(digits.train.images[predictions == 0][:10], np.array([0] * 9 + [1]), digits.train.classes)
    metrics = training.make_validation_fn(teacher, val)(teacher.variables)
    assert metrics == {"validation_accuracy": 0.9, "validation_balanced_accuracy": 0.5}
