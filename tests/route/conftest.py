"""The domains and the stage cache that the tests of the `router` recipe share."""

import numpy as np
import pytest

from kd_jax import recipes

SHORT_RUN_OVERRIDES = {
    "experts": "small_4,repvgg_4",
    "data.size": 8,
    "data.channels": 1,
    "data.augment": "none",
    "data.validation": 0.25,
    "report": False,
    "train.steps": 80,
    "train.optimizer": "adamw",
    "gate.model": "small_8",
    "gate.train.steps": 120,
    "gate.train.optimizer": "adamw",
}


def create_binary_noise(image):
    return np.random.default_rng(int(image.sum())).integers(0, 2, image.shape, np.uint8) * 255


@pytest.fixture(scope="session")
def workspace(tmp_path_factory, write_image_directory):
    """A directory of domains that differ in image size, channel count and class count. Two share class names."""
    directory = tmp_path_factory.mktemp("domains")
    write_image_directory(directory / "plain", "012", 30)
    write_image_directory(directory / "large", "34", 30, lambda x: x.repeat(3, 0).repeat(3, 1)[..., None].repeat(3, -1))
    write_image_directory(directory / "inverted", "012", 30, lambda x: 255 - x)
    write_image_directory(directory / "noise", "56", 30, create_binary_noise)
    return directory


@pytest.fixture(scope="session")
def run_router(workspace):
    """Returns a function that runs the recipe in `workspace`, with one stage cache for all runs."""

    def run_recipe(run_name, domain_names=("plain", "large"), **overrides):
        overrides = (
            SHORT_RUN_OVERRIDES | {"domains": [workspace / domain_name for domain_name in domain_names]} | overrides
        )
        return recipes.run("router", workspace / run_name, overrides, store=workspace / "stages")

    return run_recipe


@pytest.fixture(scope="session")
def read_model_files():
    """Returns a function that maps the relative path of each model file below a directory to its bytes."""
    return lambda directory: {path.relative_to(directory): path.read_bytes() for path in directory.rglob("model.*")}
