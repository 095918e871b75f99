import json
import shutil
from pathlib import Path

import pytest

from kd_jax import recipes
from kd_jax.errors import UserError

SAVED_DOMAINS = ["a=digits#0:3", "b=digits#3:6", "c=digits#6:8"]


@pytest.fixture
def router_directory(tmp_path, monkeypatch):
    """A completed router run in the default run directory."""
    monkeypatch.chdir(tmp_path)
    directory = shutil.copytree(Path(__file__).parents[1] / "fixtures/format1/router", tmp_path / "runs/router")
    config = json.loads((directory / "config.json").read_text())
    (directory / "config.json").write_text(json.dumps(config | {"domains": SAVED_DOMAINS}))
    return directory


@pytest.mark.parametrize(
    "domains", [["x=elsewhere/x", "y=elsewhere/y"], [*SAVED_DOMAINS[:2], "c=digits#8:10"]], ids=["all", "one"]
)
def test_default_directory_rejects_router_with_replaced_domains(router_directory, domains):
    with pytest.raises(UserError, match=r"model of other data \(digits#0:3, "):
        recipes.run("router", overrides={"domains": domains})


# An invalid method stops the run immediately after the run directory check.
@pytest.mark.parametrize(
    "domains",
    [[*SAVED_DOMAINS, "d=digits#8:10"], SAVED_DOMAINS[:2], ["renamed=digits#6:8", *SAVED_DOMAINS[:2]]],
    ids=["added", "removed", "renamed"],
)
def test_default_directory_accepts_router_with_added_or_removed_domain(router_directory, domains):
    with pytest.raises(UserError, match="Unknown routing method"):
        recipes.run("router", overrides={"domains": domains, "method": "invalid"})


def test_explicit_directory_accepts_router_with_replaced_domains(router_directory):
    with pytest.raises(UserError, match="Unknown routing method"):
        recipes.run("router", router_directory, {"domains": ["x=elsewhere/x", "y=elsewhere/y"], "method": "invalid"})
