import dataclasses
import logging
import os
import re
import signal

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import struct
from hypothesis import given, strategies

from kd_jax import data, parallel, training
from kd_jax.errors import UserError
from kd_jax.training import input_pipeline, loop
from kd_jax.training.trainer import TrainingJob

PLAN = training.Plan(steps=30, batch_size=4, optimizer="sgd", learning_rate=0.1)
EXAMPLES = np.linspace(0, 1, 10, dtype="float32")


@dataclasses.dataclass(frozen=True)
class NoisyMeanTask:
    """Fits a vector to the batch mean plus noise, so that the result depends on every batch and key."""

    plan: training.Plan = PLAN
    non_finite_step: int = -1

    def init(self, initial_value, key):
        return training.TrainState.create_from_variables({"params": {"mean": jnp.ones(8) * initial_value}}, self.plan)

    def step(self, state, initial_value, batch, key):
        def compute_loss(variables):
            error = jnp.mean((variables["params"]["mean"] - batch.mean() - jax.random.normal(key, (8,))) ** 2)
            penalty = jnp.where(state.step + 1 == self.non_finite_step, jnp.nan, 0)
            return error + penalty, {"batch_mean": batch.mean(), "penalty": penalty}, {}

        return state.minimize_loss(compute_loss)

    def result(self, state):
        return state.params


@struct.dataclass
class AddOffset:
    offset: float

    def __call__(self, batch, key):
        return batch + self.offset


def fit_mean(task=NoisyMeanTask(), examples=EXAMPLES, steps=30, **options):
    return training.fit(task, np.float32(3), data.Batches(examples, 4), steps=steps, **options)["mean"]


def create_lazy_array(array):
    return data.LazyArray(array.__getitem__, np.arange(len(array)), array.shape[1:], array.dtype, "examples")


def make_signal_callback(step, signal_number):
    return lambda record: record["step"] == step and os.kill(os.getpid(), signal_number)


@given(*(strategies.integers(lower_bound, 20) for lower_bound in (1, 1, 0, 1)))
def test_batch_indices_are_consecutive_slices_of_the_epoch_permutations(
    example_count, batch_size, start_batch, batch_count
):
    epoch_permutations = [
        np.random.default_rng([7, epoch]).permutation(example_count) for epoch in range(800 // example_count + 1)
    ]
    expected = np.concatenate(epoch_permutations)[
        start_batch * batch_size : (start_batch + batch_count) * batch_size
    ].reshape(batch_count, batch_size)
    actual = data.Batches(np.zeros(example_count), batch_size, seed=7).get_indices(start_batch, batch_count)
    np.testing.assert_array_equal(actual, expected)


@pytest.mark.parametrize("steps", [30, 333])
def test_steps_per_call_changes_neither_weights_nor_log(steps):
    records_by_steps_per_call = {1: [], 7: []}
    expected, actual = (
        fit_mean(
            steps=steps,
            steps_per_call=steps_per_call,
            log=records.append,
            evaluate=lambda params: {"sum": params["mean"].sum()},
        )
        for steps_per_call, records in records_by_steps_per_call.items()
    )
    np.testing.assert_allclose(actual, expected, atol=1e-6)
    assert records_by_steps_per_call[7] == [pytest.approx(record, abs=1e-5) for record in records_by_steps_per_call[1]]


def test_log_records_average_the_steps_since_the_previous_record():
    records = []
    fit_mean(steps=333, steps_per_call=7, log=records.append)
    batch_means = EXAMPLES[data.Batches(EXAMPLES, 4).get_indices(0, 333)].mean(1)
    assert [record["step"] for record in records] == list(range(3, 334, 3))
    np.testing.assert_allclose(
        [record["batch_mean"] for record in records], batch_means.reshape(-1, 3).mean(1), atol=1e-6
    )


@pytest.mark.parametrize("steps_per_call", [1, 7])
def test_evaluation_reads_current_weights_without_changing_them(steps_per_call):
    records = []
    actual = fit_mean(
        evaluate=lambda params: {"sum": params["mean"].sum()}, log=records.append, steps_per_call=steps_per_call
    )
    np.testing.assert_array_equal(actual, fit_mean(steps_per_call=steps_per_call))
    expected = {step: fit_mean(steps=step).sum() for step in (6, 12, 18, 24, 30)}
    assert {record["step"]: record["sum"] for record in records if "sum" in record} == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize(
    ("steps", "steps_per_call", "call_count"), [(70, 7, 10), (140, 7, 20), (72, 7, 12), (500, 0, 10), (120, 0, 3)]
)
def test_accelerator_path_transfers_and_dispatches_once_per_call(monkeypatch, steps, steps_per_call, call_count):
    call_counts = {"programs": 0, "index transfers": 0, "metric reads": 0, "data transfers": 0}

    def count_calls(counter_name, function):
        def record_call(*arguments):
            call_counts[counter_name] += 1
            return function(*arguments)

        return record_call

    for target, attribute_name, counter_name in (
        (jax.stages.Compiled, "__call__", "programs"),
        (input_pipeline, "_gather_batches", "index transfers"),
        (loop.CallMetrics, "fetch_values", "metric reads"),
        (input_pipeline, "_copy_to_devices", "data transfers"),
    ):
        monkeypatch.setattr(target, attribute_name, count_calls(counter_name, getattr(target, attribute_name)))
    read_indices = []
    examples = dataclasses.replace(
        create_lazy_array(EXAMPLES), read=lambda indices: read_indices.append(indices) or EXAMPLES[indices]
    )
    with parallel.disable_cpu_kernels():
        fit_mean(examples=examples, steps=steps, steps_per_call=steps_per_call)
    assert call_counts == dict.fromkeys(call_counts, call_count) | {"data transfers": 1}
    assert len(read_indices) == 1


def test_large_lazy_array_is_copied_to_the_device_in_chunks(monkeypatch):
    monkeypatch.setattr(input_pipeline, "_TRANSFER_CHUNK_BYTES", 12)
    with parallel.disable_cpu_kernels():
        np.testing.assert_allclose(fit_mean(examples=create_lazy_array(EXAMPLES)), fit_mean(), atol=0)


@pytest.mark.parametrize("steps_per_call", [1, 7])
def test_streamed_batches_equal_resident_batches(steps_per_call):
    actual = fit_mean(examples=create_lazy_array(EXAMPLES), steps_per_call=steps_per_call)
    np.testing.assert_array_equal(actual, fit_mean(steps_per_call=steps_per_call))


@pytest.mark.parametrize(("signal_number", "steps_per_call"), [(signal.SIGTERM, 1), (signal.SIGINT, 7)])
def test_signal_saves_a_checkpoint_that_resumes_bit_identically(tmp_path, signal_number, steps_per_call):
    options = {"steps": 333, "steps_per_call": steps_per_call}
    expected_log, resumed_log = [], []
    expected = fit_mean(log=expected_log.append, **options)
    with pytest.raises(training.Interrupted, match=r"step (7|14) of 333"):
        fit_mean(folder=tmp_path, log=make_signal_callback(6, signal_number), **options)
    assert len(list(tmp_path.glob("[0-9]*"))) == 1
    np.testing.assert_array_equal(fit_mean(folder=tmp_path, log=resumed_log.append, **options), expected)
    assert resumed_log == expected_log


@pytest.mark.parametrize("signal_number", [signal.SIGTERM, signal.SIGUSR2])
def test_training_continues_after_application_signal_handler(tmp_path, signal_number):
    checkpoints_at_signal = []
    previous_handler = signal.signal(signal_number, lambda *_: checkpoints_at_signal.extend(os.listdir(tmp_path)))
    try:
        actual = fit_mean(folder=tmp_path, log=make_signal_callback(5, signal_number))
    finally:
        signal.signal(signal_number, previous_handler)
    assert checkpoints_at_signal == ["6"]
    np.testing.assert_array_equal(actual, fit_mean())


@pytest.mark.parametrize(("steps_per_call", "expected_checkpoints"), [(1, ["16", "17"]), (7, ["14", "7"])])
def test_non_finite_loss_names_its_step_and_keeps_earlier_checkpoints(
    tmp_path, monkeypatch, steps_per_call, expected_checkpoints
):
    monkeypatch.setenv("KD_JAX_CHECKPOINT_SECONDS", "0")
    with pytest.raises(UserError, match=r"penalty is not finite at step 18\."):
        fit_mean(NoisyMeanTask(non_finite_step=18), folder=tmp_path, steps_per_call=steps_per_call)
    assert sorted(os.listdir(tmp_path)) == expected_checkpoints


def test_memory_mapped_array_is_streamed(tmp_path, monkeypatch):
    np.save(tmp_path / "examples.npy", EXAMPLES)
    expected = fit_mean()
    monkeypatch.setattr(
        input_pipeline,
        "_copy_to_devices",
        lambda _: pytest.fail("_copy_to_devices was called for a memory-mapped array."),
    )
    np.testing.assert_array_equal(fit_mean(examples=np.load(tmp_path / "examples.npy", mmap_mode="r")), expected)


@dataclasses.dataclass(frozen=True)
class CountingTask:
    initial_value: float

    def init(self, frozen, key):
        return {"total": self.initial_value}

    def step(self, state, frozen, batch, key):
        return {"total": state["total"] + 0.5}, {"loss": float(state["total"]) if frozen else 0.0}

    def result(self, state):
        return state


def test_state_dtype_change_raises_error_with_leaf_path():
    with pytest.raises(UserError, match=r"changed state\['total'\] from int32\[\] to float32\[\]"):
        training.fit(CountingTask(0), steps=4)


def test_task_runs_eagerly_under_disable_jit():
    with jax.disable_jit():
        assert training.fit(CountingTask(1.0), True, steps=4) == {"total": 3.0}


def test_corrupt_checkpoint_raises_error_without_deleting_it(tmp_path):
    with pytest.raises(training.Interrupted):
        fit_mean(folder=tmp_path, log=make_signal_callback(2, signal.SIGINT))
    for path in filter(os.path.isfile, tmp_path.rglob("*")):
        path.write_bytes(b"corrupt")
    with pytest.raises(UserError, match=r"checkpoint .*3 is corrupt"):
        fit_mean(folder=tmp_path)
    assert os.listdir(tmp_path) == ["3"]


def test_joint_jobs_match_separate_runs_with_mixed_lengths_checkpoints_and_failures(tmp_path):
    batches = training.TransformedBatches(data.Batches(EXAMPLES, 4), AddOffset(np.float32(1)))
    with pytest.raises(training.Interrupted):
        log_callback = make_signal_callback(3, signal.SIGINT)
        training.fit(NoisyMeanTask(), np.float32(3), batches, steps=30, folder=tmp_path, log=log_callback)
    jobs = [
        TrainingJob(NoisyMeanTask(), np.float32(3), 30, checkpoint_directory=tmp_path, name="resumed"),
        TrainingJob(NoisyMeanTask(), np.float32(3), 12, name="short"),
        TrainingJob(NoisyMeanTask(non_finite_step=18), np.float32(3), 30, name="failing"),
    ]
    job_results = {}
    errors = loop.fit_jointly(
        jobs, batches, lambda job, task_result: job_results.update({job.name: task_result}), steps_per_call=7
    )
    np.testing.assert_allclose(job_results["resumed"]["mean"], fit_mean(examples=EXAMPLES + 1), atol=1e-6)
    np.testing.assert_allclose(job_results["short"]["mean"], fit_mean(examples=EXAMPLES + 1, steps=12), atol=1e-6)
    assert "In failing, penalty is not finite at step 18." in str(errors[jobs[2]])


def test_progress_logs_throughput_and_remaining_time_without_terminal(monkeypatch, caplog):
    monkeypatch.setenv("KD_JAX_PROGRESS_SECONDS", "0")
    monkeypatch.setattr(logging.getLogger("kd_jax"), "propagate", True)
    with caplog.at_level(logging.INFO, "kd_jax"):
        fit_mean(steps_per_call=7, name="student")
    pattern = r"student: (\d+) of 30 steps, [\d,.]+ steps/s, \d\d:\d\d left, loss [\d.]+"
    assert [re.fullmatch(pattern, message)[1] for message in caplog.messages] == ["14", "21", "28", "29", "30"]


def test_out_of_memory_error_names_batch_size_and_image_size(monkeypatch, create_model, digits):
    monkeypatch.setattr(parallel, "get_available_device_memory", lambda: 1000)
    with pytest.raises(UserError, match="Out of memory in classifier at batch size 4 and image size 8x8"):
        training.train_classifier(create_model(), digits.train, plan=PLAN)


def test_stages_train_reuses_result_only_for_equal_inputs(tmp_path):
    def run_stage(task=NoisyMeanTask(), initial_value=3.0, examples=EXAMPLES, **options):
        stages = training.Stages(tmp_path)
        stages.train("stage", task, np.float32(initial_value), data.Batches(examples, 4), steps=30, **options)
        return stages.stage_statuses["stage"]

    assert run_stage() == "computed"
    assert run_stage(seed=1) == "computed"
    assert run_stage(initial_value=2.0) == "computed"
    assert run_stage(examples=EXAMPLES[::-1]) == "computed"
    assert run_stage(NoisyMeanTask(non_finite_step=99)) == "computed"
    assert run_stage(NoisyMeanTask(PLAN.replace(steps_per_call=7)), steps_per_call=7) == "reused"
