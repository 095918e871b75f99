"""User-defined terms with state. One method contains all of them, so that one program is compiled."""

import signal

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from kd_jax import data, distill, losses, training

PLAN = training.Plan(steps=12, batch_size=20, optimizer="sgd", learning_rate=0.01)
STEPS_PER_EPOCH = 2


class BatchNormRegressor(nn.Module):
    """Reads its running statistics too, so that they affect the student's weights."""

    @nn.compact
    def __call__(self, student_embedding, teacher_embedding):
        batch_norm, projection = nn.BatchNorm(momentum=0.5), nn.Dense(teacher_embedding.shape[1])(student_embedding)
        prediction = batch_norm(projection, use_running_average=False) + 0.01 * batch_norm(
            projection, use_running_average=True
        )
        return jnp.mean((prediction - teacher_embedding) ** 2)


class MemoryBank(nn.Module):
    """Instance discrimination against a bank of the student's earlier embeddings."""

    @nn.compact
    def __call__(self, student_embedding, example_indices, example_count):
        embedding = losses.unit(student_embedding)
        bank = self.variable("memory", "bank", jnp.zeros, (example_count, embedding.shape[1]))
        loss = losses.cross_entropy(10 * embedding @ bank.value.T, example_indices)
        if not self.is_initializing():
            bank.value = bank.value.at[example_indices].set(embedding)
        return loss


class OccurrenceCounter(nn.Module):
    """Returns how often the examples of the batch occurred in earlier steps, on average."""

    @nn.compact
    def __call__(self, example_indices, example_count):
        occurrence_counts = self.variable("counters", "occurrences", jnp.zeros, example_count, jnp.int32)
        mean_count = occurrence_counts.value[example_indices].mean()
        if not self.is_initializing():
            occurrence_counts.value = occurrence_counts.value.at[example_indices].add(1)
        return mean_count


def count_label_mismatches(labels, example_labels, example_indices):
    return jnp.sum(example_labels[example_indices] != labels)


def count_channels(student_maps, teacher_maps):
    return sum(feature_map.shape[-1] for feature_map in student_maps + teacher_maps)


def sample_uniform(prng_key):
    return jax.random.uniform(prng_key)


METHOD = distill.Method(
    (
        distill.LossTerm("regressor", BatchNormRegressor()),
        distill.LossTerm("bank", MemoryBank()),
        distill.LossTerm("occurrences", OccurrenceCounter(), 0.0),
        distill.LossTerm("mismatches", count_label_mismatches, 0.0),
        distill.LossTerm("loss", count_channels, 0.0),
        distill.LossTerm("sample", sample_uniform, 0.0),
        distill.LossTerm("sample", sample_uniform, 0.0),
    )
)


@pytest.fixture(scope="module")
def train_student(teacher, digits, create_model):
    example_count = STEPS_PER_EPOCH * PLAN.batch_size
    train = data.load("digits", per_class=example_count // 10, validation=0).train
    teacher_outputs = distill.study(teacher, train, digits.val.images[:example_count])
    return lambda stages: distill.distil(create_model(), teacher_outputs, METHOD, plan=PLAN, stages=stages)[-1]


@pytest.fixture(scope="module")
def uninterrupted_run(train_student):
    records = []
    return train_student(training.Stages(log=records.append)), records


@pytest.fixture(scope="module")
def logged_metrics(uninterrupted_run):
    records = uninterrupted_run[1]
    return {key: [record[key] for record in records] for key in records[0]}


@pytest.mark.parametrize("term_name", ["regressor", "bank"])
def test_training_reduces_stateful_term(logged_metrics, term_name):
    assert np.mean(logged_metrics[term_name][-2:]) < np.mean(logged_metrics[term_name][:2])


def test_term_state_persists_between_steps(logged_metrics):
    assert logged_metrics["occurrences"] == [step // STEPS_PER_EPOCH for step in range(PLAN.steps)]


def test_example_indices_select_example_labels(logged_metrics):
    assert logged_metrics["mismatches"] == [0] * PLAN.steps


def test_term_receives_all_feature_maps(logged_metrics, teacher, create_model):
    shapes = create_model().infer_output_shapes().features + teacher.infer_output_shapes().features
    assert logged_metrics["loss_2"][0] == sum(shape.shape[-1] for shape in shapes)


def test_terms_with_same_name_log_distinct_samples_at_each_step(logged_metrics):
    assert len({*logged_metrics["sample"], *logged_metrics["sample_2"]}) == 2 * PLAN.steps


def test_student_excludes_variables_of_terms(uninterrupted_run, create_model):
    assert jax.tree.structure(uninterrupted_run[0].variables) == jax.tree.structure(create_model().variables)


def test_stateful_terms_resume_bit_identically(train_student, uninterrupted_run, tmp_path):
    def interrupt_at_step_five(record):
        if record["step"] == 5:
            signal.raise_signal(signal.SIGINT)

    with pytest.raises(training.Interrupted):
        train_student(training.Stages(tmp_path, interrupt_at_step_five))
    assert list(tmp_path.glob("*/checkpoints/[5-9]"))
    records = []
    student = train_student(training.Stages(tmp_path, records.append))
    jax.tree.map(np.testing.assert_array_equal, student.variables, uninterrupted_run[0].variables)
    assert records == uninterrupted_run[1]
