"""Hyperparameter search, on a recipe that computes its metrics from the config without training."""

import json
import shlex

import pytest

from kd_jax import recipes
from kd_jax.errors import UserError

pytest.importorskip("optuna")

# The validation metrics are best at rate=0.01, and the test metric at the largest rate.
RECIPE_SOURCE = """
import math

from kd_jax import recipes
from kd_jax.configs._fields import create_base_config
from kd_jax.errors import UserError

def run(config, context):
    if config.rate > config.max_rate:
        raise UserError("diverged")
    error = abs(math.log10(config.rate) + 2) + config.seed
    metrics = {"accuracy": config.rate} | {"validation_accuracy": 1 - error / 4, "validation_mse": error}
    return recipes.RecipeResult(lambda path: None, metrics if config.has_validation else {"accuracy": 1}, {})

RECIPE = recipes.Recipe(run)

def get_config():
    fields = {"rate": 1.0, "max_rate": 1.0, "depth": 1, "method": "", "has_validation": True, "report": False}
    return create_base_config(f"{__file__}:RECIPE", "analytic", **fields)
"""
SEARCH_SPACE = {"rate": "log:0.0001..1"}


def read_run_configs(search_directory):
    return {
        path.parent: json.loads(path.read_text()) for path in sorted(search_directory.glob("trial*/seed*/config.json"))
    }


@pytest.fixture(scope="module")
def config_path(tmp_path_factory):
    path = tmp_path_factory.mktemp("recipe") / "analytic.py"
    path.write_text(RECIPE_SOURCE)
    return str(path)


@pytest.fixture(autouse=True)
def skip_figures(monkeypatch):
    """Rendering a sweep's plot would take most of each test's time."""
    monkeypatch.setattr("kd_jax.report.tables.render_figure", lambda *arguments: b"")
    monkeypatch.setattr("kd_jax.report.tables.write_page", lambda *arguments: None)


@pytest.mark.parametrize("metric", ["", "validation_mse"])
def test_search_selects_trial_with_best_validation_metric(metric, config_path, tmp_path):
    best_trial = recipes.search(config_path, SEARCH_SPACE, tmp_path, trial_count=6, metric=metric)
    rates = [config["rate"] for config in read_run_configs(tmp_path).values()]
    assert best_trial["overrides"]["rate"] == min(rates, key=lambda rate: max(rate / 0.01, 0.01 / rate))


def test_search_averages_metric_over_seeds(config_path, tmp_path):
    best_trial = recipes.search(config_path, {"rate": [0.01]}, tmp_path, trial_count=1, seed_count=2)
    assert best_trial["value"] == pytest.approx((1 + 0.75) / 2)


def test_extended_search_reuses_completed_trials(config_path, tmp_path):
    recipes.search(config_path, SEARCH_SPACE, tmp_path, trial_count=6)
    expected_modification_times = {path: path.stat().st_mtime_ns for path in tmp_path.glob("trial*/seed0/results.json")}
    recipes.search(config_path, SEARCH_SPACE, tmp_path, trial_count=7)
    assert {path: path.stat().st_mtime_ns for path in expected_modification_times} == expected_modification_times
    assert len(read_run_configs(tmp_path)) == 7


def test_search_continues_after_failed_trial(config_path, tmp_path):
    recipes.search(config_path, SEARCH_SPACE, tmp_path, {"max_rate": 0.02}, trial_count=4, parallel_trials=2)
    failure_count = len(list(tmp_path.glob("trial*/seed0/error.txt")))
    assert 0 < failure_count == 4 - len(read_run_configs(tmp_path))


def test_search_command_prints_overrides_of_best_trial(config_path, run_cli, tmp_path):
    space = ("rate=0.001,0.1", "depth=2..9", "T=log:0.5..8")
    _, stdout, _ = run_cli(
        "search", config_path, *space, "--config.method=kd(t={T})", "--trials=2", "--workdir", tmp_path
    )
    best_directory = tmp_path / f"trial{json.loads((tmp_path / 'best.json').read_text())['trial']}/seed0"
    run_cli(*shlex.split(stdout.splitlines()[-1])[1:], "--workdir", tmp_path / "repeated")
    repeated_config = json.loads((tmp_path / "repeated/config.json").read_text())
    assert repeated_config == read_run_configs(tmp_path)[best_directory]
    assert 0.5 <= float(repeated_config["method"].removeprefix("kd(t=").removesuffix(")")) <= 8


def test_search_table_omits_test_metrics(config_path, tmp_path):
    recipes.search(config_path, SEARCH_SPACE, tmp_path, trial_count=1)
    assert (tmp_path / "table.md").read_text().startswith("| trial | rate | seeds | validation_accuracy |\n")


@pytest.mark.parametrize(
    ("space", "options", "message"),
    [
        (SEARCH_SPACE, {"metric": "accuracy"}, "must start with validation_"),
        (SEARCH_SPACE, {"metric": "validation_map"}, "Unknown validation metric"),
        (SEARCH_SPACE, {"trial_count": 0}, "--trials must be at least 1"),
        (SEARCH_SPACE, {"overrides": {"has_validation": False}}, "never uses test metrics"),
        (SEARCH_SPACE, {"overrides": {"max_rate": 0}, "trial_count": 2}, "All 2 trials failed.*diverged"),
        ({"seed": "0..9"}, {}, "changes the validation images"),
        ({"rate": "log:0..1"}, {}, "rate='log:0..1' is invalid"),
        ({"rate": "0.1-1"}, {}, "expected LOW..HIGH"),
        ({"depth": "1,two"}, {}, "depth takes an integer"),
        ({"rates": "0..1"}, {}, "rates"),
    ],
)
def test_search_rejects_invalid_arguments(space, options, message, config_path, tmp_path):
    with pytest.raises(UserError, match=message):
        recipes.search(config_path, space, tmp_path, **options)
