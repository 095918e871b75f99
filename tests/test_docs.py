"""Checks the docs against the library. An example is a Python block that starts with its filename in a comment."""

import annotationlib
import inspect
import json
import pkgutil
import re
import runpy
from pathlib import Path

import flax.linen as nn
import jax
import numpy as np
import pytest

from kd_jax import data, distill, recipes, training, zoo
from kd_jax.files import flatten_config

ROOT = Path(__file__).parents[1]
PAGES = {path: path.read_text("utf-8") for path in (ROOT / "README.md", *(ROOT / "docs").glob("*.md"))}
EXAMPLES = {
    filename: code
    for text in PAGES.values()
    for code, filename in re.findall(r"```python\n(# (\w+\.py)\n.*?)```", text, re.DOTALL)
}
API_SIGNATURES = dict(re.findall(r"^\| `(\w+\.[\w.]+)\((.*?)\)` \|", PAGES[ROOT / "docs/api.md"], re.MULTILINE))
SHORT_RUN_OVERRIDES = {"train.steps": 40, "train.optimizer": "adamw", "report": False}


@pytest.fixture(scope="module")
def example_directory(tmp_path_factory):
    """The working directory, which contains every example as a file."""
    directory = tmp_path_factory.mktemp("examples")
    for filename, code in EXAMPLES.items():
        (directory / filename).write_text(code, "utf-8")
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.chdir(directory)
        yield directory


@pytest.fixture(scope="module")
def config_fields():
    configs = map(recipes.load_config, recipes.list_builtin_configs())
    return {field for config in configs for field in flatten_config(config.to_dict())}


def test_pmap_example_matches_single_device_results(example_directory, run_python):
    check_names = (
        "triplet_kl",
        "local_ncm_kl",
        "entropy_loss",
        "one_hot_loss",
        "discrete_loss",
        "activation_loss",
        "MAML",
    )
    output = run_python("own_pmap.py", device_count=4, cwd=example_directory)
    assert output.splitlines() == [f"{check_name} matches on 4 devices" for check_name in check_names]


def test_custom_network_example_trains_accurate_student(example_directory, capsys):
    runpy.run_path("own_networks.py", run_name="__main__")
    assert float(capsys.readouterr().out.split()[-1]) > 0.8


def test_custom_loss_examples_train_student(example_directory, teacher_path, tmp_path):
    method = "kd+5*my_losses:similarity+my_stateful_losses:contrast"
    overrides = {"teacher.source": teacher_path, "guard": False, "baseline": False, "method": method}
    run_results = recipes.run("quickstart", tmp_path, SHORT_RUN_OVERRIDES | overrides)
    records = map(json.loads, (tmp_path / "metrics.jsonl").read_text().splitlines())
    assert {"similarity", "contrast"} <= {metric_name for record in records for metric_name in record}
    assert run_results["metrics"]["accuracy"] > 0.5


def test_custom_head_example_trains_and_predicts(example_directory, run_cli, write_image_directory, tmp_path):
    overrides = {"data.source": "digits", "ways": 3, "episodes": 50, "model": "small_8", "method": "my_heads:Ridge"}
    assert recipes.run("few_shot", tmp_path / "run", SHORT_RUN_OVERRIDES | overrides)["metrics"]["accuracy"] > 0.5
    image_directory = write_image_directory(tmp_path / "images")
    _, output, _ = run_cli(
        "predict", tmp_path / "run", "--module", "my_heads:Ridge", "--support", *[image_directory] * 2
    )
    assert len(output.splitlines()) == 1 + 30  # The header, and one row per image.


def test_augmentation_example_drops_ten_percent_of_pixels(example_directory):
    augment = data.choose_augment("my_augmentations:drop_pixels", channels=3)
    images = augment(np.full((64, 8, 8, 3), 255, np.uint8), jax.random.key(0))
    assert np.mean(np.asarray(images)) == pytest.approx(0.9, abs=0.02)


def test_recipe_example_fine_tunes_saved_model(example_directory, teacher_path, tmp_path):
    run_results = recipes.run("fine_tune.py", tmp_path, {"backbone": teacher_path, "train.steps": 40, "report": False})
    assert run_results["metrics"]["accuracy"] > 0.8
    assert zoo.load(tmp_path).classes == tuple("0123456789")


def test_task_example_prints_true_weights(example_directory, capsys):
    runpy.run_path("my_task.py", run_name="__main__")
    assert capsys.readouterr().out.splitlines()[-1] == "[ 0.5  -0.25]"


@pytest.mark.parametrize("plan_name", ["lion", "adam", "sgd"])
def test_plan_example_fits_true_weights(example_directory, plan_name):
    plan = runpy.run_path("my_plans.py")[plan_name]
    np.testing.assert_allclose(runpy.run_path("my_task.py")["fit_weights"](plan), [0.5, -0.25], atol=0.05)


@pytest.mark.parametrize("api_name", API_SIGNATURES)
def test_api_signature_matches_source(api_name):
    package, _, attribute = api_name.partition(".")
    api_object = pkgutil.resolve_name(f"kd_jax.{package}:{attribute}")
    is_flax_module = inspect.isclass(api_object) and issubclass(api_object, nn.Module)
    omitted_names = ("parent", "name") if is_flax_module else ("self",)
    source_parameters = inspect.signature(api_object, annotation_format=annotationlib.Format.STRING).parameters.values()
    namespace = {cls.__name__: cls for cls in (training.Plan, data.Augment, data.SourceOptions, distill.Refilled)}
    documented_parameters = inspect.signature(eval(f"lambda {API_SIGNATURES[api_name]}: None", namespace)).parameters

    # The page abbreviates long defaults as `...`.
    abbreviated_names = {parameter.name for parameter in documented_parameters.values() if parameter.default is ...}
    assert [(parameter.name, parameter.kind, parameter.default) for parameter in documented_parameters.values()] == [
        (parameter.name, parameter.kind, ... if parameter.name in abbreviated_names else parameter.default)
        for parameter in source_parameters
        if parameter.name not in omitted_names
    ]


def test_every_api_table_row_has_checked_signature():
    tables = re.findall(r"\| Signature \| Returns \|\n\|---\|---\|\n((?:\|.*\n)+)", PAGES[ROOT / "docs/api.md"])
    assert "".join(tables).count("\n") == len(API_SIGNATURES) > 0


def test_relative_links_point_to_existing_files():
    links = [
        (path, link) for path, page_text in PAGES.items() for link in re.findall(r"\]\((?!http)([^)#]+)", page_text)
    ]
    assert links
    assert [link for path, link in links if not (path.parent / link).exists()] == []


def test_documented_overrides_are_config_fields(config_fields, example_directory):
    custom_fields = flatten_config(recipes.load_config("fine_tune.py").to_dict()).keys()
    documented_fields = {
        field_name for page_text in PAGES.values() for field_name in re.findall(r"--config\.(\w+(?:\.\w+)*)", page_text)
    }
    assert documented_fields - config_fields - custom_fields == set()


def test_every_config_field_is_documented(config_fields):
    code_spans = re.findall(r"`([^`\n]+)`", PAGES[ROOT / "docs/configs.md"])
    documented_names = set(re.findall(r"\w+", " ".join(code_spans)))
    assert {field_name for field in config_fields for field_name in field.split(".")} - documented_names == set()
