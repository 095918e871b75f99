"""Logging to Weights & Biases, in its offline mode and without error reporting, so that it opens no connection."""

import json
import struct

import pytest
from kd_jax.configs._fields import create_base_config

from kd_jax import recipes
from kd_jax.recipes.wandb_logging import WandbLogger

RECORDS = [{"stage": "teacher", "step": 5, "loss": 2.0}, {"stage": "student", "step": 1, "loss": 0.5}]


@pytest.fixture(scope="module", autouse=True)
def offline_wandb(tmp_path_factory):
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setenv("WANDB_MODE", "offline")
        monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
        for directory_kind in ("CONFIG", "CACHE", "DATA"):
            monkeypatch.setenv(f"WANDB_{directory_kind}_DIR", str(tmp_path_factory.mktemp("wandb")))
        wandb = pytest.importorskip("wandb")
        # Disables the collection of system metrics and host information.
        wandb.setup(wandb.Settings(x_disable_stats=True, x_disable_meta=True, x_disable_machine_info=True))
        yield
        wandb.teardown()


def read_wandb_records(directory, record_type):
    """Parses the offline run's log, which has LevelDB's format and fits in one block."""
    from wandb.proto.wandb_internal_pb2 import Record

    (path,) = directory.glob("wandb/offline-run-*/*.wandb")
    log_bytes, header_size, records = path.read_bytes(), 7, []
    offset = header_size
    while offset < len(log_bytes):
        _, record_size, _ = struct.unpack_from("<IHB", log_bytes, offset)
        offset += header_size + record_size
        records.append(Record.FromString(log_bytes[offset - record_size : offset]))
    return [getattr(record, record_type) for record in records if record.HasField(record_type)]


def parse_entries(record_entries):
    return {entry.key or ".".join(entry.nested_key): json.loads(entry.value_json) for entry in record_entries}


def run_recipe(config, context):
    for record in RECORDS:
        context.stages._log(record)
    return recipes.RecipeResult(lambda path: None, {"accuracy": 0.75}, {})


RECIPE = recipes.Recipe(run_recipe)


@pytest.fixture(scope="module")
def run_directory(offline_wandb, tmp_path_factory):
    directory = tmp_path_factory.mktemp("run")
    config = create_base_config(f"{__file__}:RECIPE", "logged", wandb="my-project", report=False, seed=7)
    recipes.run(config, directory)
    return directory


def test_wandb_run_has_project_and_config(run_directory):
    (run,) = read_wandb_records(run_directory, "run")
    assert (run.project, parse_entries(run.config.update)["seed"]) == ("my-project", 7)


def test_wandb_history_has_records_by_stage(run_directory):
    history = [parse_entries(record.item) for record in read_wandb_records(run_directory, "history")]
    actual = [
        {
            metric_name: metric_value
            for metric_name, metric_value in history_record.items()
            if not metric_name.startswith("_")
        }
        for history_record in history
    ]
    assert actual == [{"teacher/step": 5, "teacher/loss": 2.0}, {"student/step": 1, "student/loss": 0.5}]


def test_wandb_summary_has_final_metrics(run_directory):
    record_entries = [entry for record in read_wandb_records(run_directory, "summary") for entry in record.update]
    assert parse_entries(record_entries)["accuracy"] == 0.75


def test_wandb_logging_keeps_metrics_file(run_directory):
    assert list(map(json.loads, (run_directory / "metrics.jsonl").read_text().splitlines())) == RECORDS


def test_buffered_logger_creates_no_run_before_summary(tmp_path):
    with WandbLogger("my-project", tmp_path, {}, lambda record: None, is_buffered=True) as logger:
        logger.log_record(RECORDS[0])
    assert list(tmp_path.iterdir()) == []
