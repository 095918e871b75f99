import numpy as np
import pytest
from kd_jax.configs import classifier

from kd_jax import data, recipes, zoo
from kd_jax.errors import UserError
from kd_jax.recipes import registry

CONFIG_SOURCE = """
import functools

from kd_jax import configs, data, recipes, zoo


def run(config, context):
    splits = data.load(config.images, seed=config.seed, known=context.upstream_hashes)
    metrics = {"scaled_count": config.scale * len(splits.test), "test_checksum": splits.test.images[:].sum()}
    return recipes.RecipeResult(functools.partial(zoo.save, zoo.load(config.backbone)), metrics, {})


RECIPE = recipes.Recipe(run, input_models=["backbone"], data_sources=["images"])


def get_config():
    recipes.register_recipe("counter", RECIPE)
    return configs.create_base_config("counter", "counter", backbone="", images="", scale=1.0, report=False)
"""


@pytest.fixture(autouse=True)
def empty_registry(monkeypatch):
    monkeypatch.setattr(registry, "_custom_recipes", {})


@pytest.fixture(scope="module")
def image_directory(tmp_path_factory, write_image_directory):
    return write_image_directory(tmp_path_factory.mktemp("images"))


@pytest.fixture
def config(tmp_path, teacher_path, image_directory):
    (tmp_path / "counter.py").write_text(CONFIG_SOURCE)
    return recipes.load_config(tmp_path / "counter.py", {"backbone": teacher_path, "images": image_directory})


def test_custom_recipe_runs_with_override_of_new_field(config, tmp_path, teacher):
    run_results = recipes.run(config, tmp_path / "run", {"scale": "-0.5"})
    assert run_results["metrics"]["scaled_count"] == -0.5 * 6  # The default test split is 20% of 30 images.
    assert zoo.load(tmp_path / "run").classes == teacher.classes


def test_recipe_reference_needs_no_registration(config, tmp_path):
    registry._custom_recipes.clear()
    run_results = recipes.run(config, tmp_path / "run", {"recipe": f"{tmp_path / 'counter.py'}:RECIPE"})
    assert run_results["metrics"]["scaled_count"] == 6


def test_custom_recipe_accepts_extended_builtin_config(config, tmp_path):
    source = classifier.get_config()
    source.update(recipe="counter", backbone=config.backbone, images=config.images, scale=1.0, report=False)
    assert recipes.run(source, tmp_path / "run", {"scale": "2"})["metrics"]["scaled_count"] == 12


def test_declared_input_model_is_not_overwritten(config, tmp_path):
    recipes.run(config, tmp_path / "run")
    with pytest.raises(UserError, match="would replace its input model"):
        recipes.run(config, tmp_path / "run", {"backbone": tmp_path / "run"})


def test_training_images_of_declared_input_model_are_excluded_from_test_split(config, tmp_path, image_directory):
    recipes.run(config, tmp_path / "upstream")
    split_indices = data.split_source(data.open_source(image_directory), seed=5, validation=0)
    hashes = np.unique(data.compute_image_hashes(split_indices.source)[split_indices.train])
    np.save(tmp_path / "upstream/trained_on.npy", hashes)
    run_results = recipes.run(config, tmp_path / "run", {"backbone": tmp_path / "upstream"})
    assert (
        run_results["metrics"]["test_checksum"]
        == split_indices.read(split_indices.choose_geometry()).test.images[:].sum()
    )
    np.testing.assert_array_equal(np.load(tmp_path / "run/trained_on.npy"), hashes)


def test_declared_data_source_protects_default_run_directory(config, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    recipes.run(config)
    with pytest.raises(UserError, match="model of other data"):
        recipes.run(config, overrides={"images": "digits"})


def test_run_restarts_after_exception_in_recipe(config, tmp_path):
    def raise_error(config, context):
        raise LookupError

    recipes.register_recipe("failing", recipes.Recipe(raise_error))
    with pytest.raises(LookupError):
        recipes.run(config, tmp_path / "run", {"recipe": "failing"})
    assert recipes.run(config, tmp_path / "run")["metrics"]["scaled_count"] == 6


def test_declaration_of_unknown_field_is_rejected(config):
    recipes.register_recipe("misspelled", recipes.Recipe(print, input_models=["backbon"]))
    with pytest.raises(UserError, match=r"input_models: 'backbon'\. Did you mean 'backbone'"):
        recipes.load_config(config, {"recipe": "misspelled"})


def test_register_recipe_rejects_builtin_name():
    with pytest.raises(UserError, match="got 'distill'"):
        recipes.register_recipe("distill", recipes.Recipe(print))
