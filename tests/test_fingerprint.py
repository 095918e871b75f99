"""Cache keys change if and only if a result may change."""

import importlib
import os
import pkgutil
import shutil
import sys
from pathlib import Path

import jax
import optax
import pytest

import kd_jax
from kd_jax import code_versions, fingerprint, local_modules, losses, models, training
from kd_jax.fingerprint import compute_fingerprint
from kd_jax.plugins import load_object

IMPORT_STYLES = {
    "absolute": "from package.helper import FACTOR\ndef scale(x): return FACTOR * x",
    "relative": "from . import helper\ndef scale(x): return helper.FACTOR * x",
    "function_level": "def scale(x):\n    import package.helper\n    return package.helper.FACTOR * x",
    "transitive": "def scale(x):\n    from .namespace.proxy import FACTOR\n    return FACTOR * x",
    "literal_name": "import importlib\ndef scale(x): return importlib.import_module('package.helper').FACTOR * x",
    "computed_name": "import importlib\nNAME = 'helper'\nhelper = importlib.import_module('package.' + NAME)\n"
    "def scale(x): return helper.FACTOR * x",
}


class UserPackage:
    """A package whose `main.scale` multiplies by `helper.FACTOR`."""

    def __init__(self, parent_directory):
        self.directory = parent_directory / "package"
        (self.directory / "namespace").mkdir(parents=True)
        (self.directory / "__init__.py").touch()
        (self.directory / "namespace/proxy.py").write_text("from ..helper import FACTOR")
        self.write_factor(2)

    def write_factor(self, factor):
        path = self.directory / "helper.py"
        path.write_text(f"FACTOR = {factor}")
        os.utime(path, (factor, factor))  # A .pyc file stores the modification time in whole seconds.

    def unload_modules(self):
        for module_name in [module_name for module_name in sys.modules if module_name.partition(".")[0] == "package"]:
            del sys.modules[module_name]

    def load_function(self, style):
        """Imports `main.scale` as a new process would."""
        self.unload_modules()
        local_modules._snapshots.clear()
        (self.directory / "main.py").write_text(IMPORT_STYLES[style])
        importlib.invalidate_caches()
        return load_object("package.main:scale")


@pytest.fixture
def package(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", False)
    package = UserPackage(tmp_path)
    yield package
    package.unload_modules()


def execute_notebook_source(source, object_name="f"):
    namespace = {}
    exec(source, namespace)
    return namespace[object_name]


def test_stages_compute_in_new_process_recomputes_after_helper_edit(package, tmp_path, run_python):
    source = "import numpy as np\nfrom package import helper\ndef scale(x): return {'y': np.array(helper.FACTOR * x)}"
    (package.directory / "main.py").write_text(source)
    stages = training.Stages(tmp_path / "stages")
    stages.compute("scale", load_object("package.main:scale"), 5)
    shutil.copytree(package.directory, tmp_path / "unedited/package")
    package.write_factor(3)
    script = """
import os, sys
from kd_jax.plugins import load_object
from kd_jax.training import Stages
stages = Stages("stages")
for directory in (".", "unedited"):
    os.chdir(directory)
    sys.modules.pop("package.main", None), sys.modules.pop("package.helper", None), sys.modules.pop("package", None)
    print(stages.compute("scale", load_object("package.main:scale"), 5)["y"].item(), stages.stage_statuses["scale"])
"""
    assert run_python("-c", script, cwd=tmp_path).splitlines()[-2:] == ["15 computed", "10 reused"]


@pytest.mark.parametrize("style", IMPORT_STYLES)
def test_fingerprint_tracks_imported_helper(style, package):
    keys = []
    for factor in (2, 3, 2):
        package.write_factor(factor)
        keys.append(compute_fingerprint(package.load_function(style)))
    assert keys[0] == keys[2] != keys[1]


@pytest.mark.parametrize("style", IMPORT_STYLES)
def test_fingerprint_is_unchanged_by_first_call(style, package):
    function = package.load_function(style)
    key = compute_fingerprint(function)
    assert function(5) == 10
    assert compute_fingerprint(function) == key


def test_fingerprint_ignores_module_that_is_not_imported(package):
    function = package.load_function("relative")
    key = compute_fingerprint(function)
    (package.directory / "unrelated.py").write_text("VALUE = 1")
    importlib.invalidate_caches()
    importlib.import_module("package.unrelated")
    assert compute_fingerprint(function) == key


@pytest.mark.parametrize("style", ["relative", "function_level"])
@pytest.mark.parametrize("is_hashed_before_edit", [False, True])
def test_fingerprint_of_stale_import_differs_from_that_of_edited_file(
    style, is_hashed_before_edit, package, monkeypatch
):
    monkeypatch.setattr(sys, "dont_write_bytecode", is_hashed_before_edit)
    function = package.load_function(style)
    if is_hashed_before_edit:
        compute_fingerprint(function)
    function(5)
    package.write_factor(3)
    assert compute_fingerprint(function) != compute_fingerprint(package.load_function(style))


def test_fingerprint_after_reload_equals_that_of_new_process(package):
    function = package.load_function("relative")
    original_key = compute_fingerprint(function)
    package.write_factor(3)
    importlib.reload(sys.modules["package.helper"])
    assert original_key != compute_fingerprint(function) == compute_fingerprint(package.load_function("relative"))


def test_fingerprint_of_plugin_file_tracks_sibling_module_and_not_directory(tmp_path):
    keys = []
    for directory_name, factor in (("a", 2), ("b", 2), ("c", 3)):
        (tmp_path / directory_name).mkdir()
        (tmp_path / directory_name / "plugin.py").write_text(
            "def f(x):\n    import sibling\n    return sibling.FACTOR * x"
        )
        (tmp_path / directory_name / "sibling.py").write_text(f"FACTOR = {factor}")
        keys.append(compute_fingerprint(load_object(f"{tmp_path / directory_name}/plugin.py:f")))
    assert keys[0] == keys[1] != keys[2]


def test_hash_local_modules_skips_installed_packages(tmp_path):
    (tmp_path / "plugin.py").write_text("import json, optax, kd_jax.losses\nfrom flax import linen")
    hashes = local_modules.hash_local_modules({"__file__": str(tmp_path / "plugin.py")})
    assert [filename for filename, _ in hashes] == ["plugin.py"]


@pytest.mark.parametrize(
    "template",
    [
        "T = {}\nf = lambda x: x / T",
        "g = lambda x: x + {}\nf = lambda x: sum(g(y) for y in x)",
        "f = lambda x: sum(y ** {} for y in x)",
        "WEIGHTS = [1, {}]\nf = lambda x: x * WEIGHTS[1]",
        "def f(x): return f(x - 1) if x else {}",
        "class f:\n    def __call__(self, x): return x * {}",
        "import flax.linen as nn\nclass f(nn.Module):\n    @nn.compact\n    def __call__(self, x): return x * {}",
        "import jax\ng = jax.jit(lambda x: x * {})\nf = lambda x: g(x)",
    ],
)
def test_fingerprint_tracks_notebook_definition(template):
    keys = [compute_fingerprint(execute_notebook_source(template.format(value))) for value in (2, 3, 2)]
    assert keys[0] == keys[2] != keys[1]


@pytest.mark.parametrize(
    "source", ["from package import helper\nf = lambda: helper.FACTOR", "def f():\n    from package import helper"]
)
def test_fingerprint_of_notebook_function_tracks_local_module(source, package):
    keys = []
    for factor in (2, 3, 2):
        package.write_factor(factor)
        package.load_function("relative")
        keys.append(compute_fingerprint(execute_notebook_source(source)))
    assert keys[0] == keys[2] != keys[1]


def test_fingerprint_ignores_global_that_function_assigns():
    function = execute_notebook_source("calls = 0\ndef f():\n    global calls\n    calls += 1")
    key = compute_fingerprint(function)
    function()
    assert compute_fingerprint(function) == key


def test_fingerprint_tracks_values_bound_by_optax_and_jax():
    functions = [
        *(optax.adamw(optax.cosine_decay_schedule(0.1, step_count)) for step_count in (10, 20)),
        *(optax.sgd(0.1, momentum) for momentum in (0.8, 0.9)),
        *(optax.chain(optax.clip(max_delta), optax.contrib.muon(0.1)) for max_delta in (1, 2)),
        *(jax.vmap(losses.soft_target_kl, axis) for axis in (0, 1)),
    ]
    assert len(set(map(compute_fingerprint, functions))) == len(functions)


def test_fingerprint_tracks_distribution_version(monkeypatch):
    key = compute_fingerprint(optax.sgd(0.1))
    monkeypatch.setattr(fingerprint, "_get_distribution_version", lambda package: "0.0.1")
    assert compute_fingerprint(optax.sgd(0.1)) != key


LIBRARY_KEYS_SCRIPT = """
import jax.numpy as jnp, optax, kd_jax
from kd_jax import data, distill, losses, models, training
from kd_jax.fingerprint import compute_fingerprint
optimizer = optax.chain(optax.contrib.muon(optax.warmup_cosine_decay_schedule(0, 0.1, 5, 50)), optax.adamw(0.1))
hash_inputs = (
    training.fit, training.Plan(), data.Augment(), data.read_image, losses.soft_target_kl, models.build("small_4", 3),
    distill.get_builtin_methods(), optimizer, jnp.bfloat16, jnp.tanh, {"a", "b", "c"},
)
keys = " ".join(map(compute_fingerprint, hash_inputs))
"""


def test_library_keys_in_new_process_are_unchanged_by_comment_edits(tmp_path, run_python):
    ignore_bytecode = shutil.ignore_patterns("__pycache__")
    for path in shutil.copytree(Path(kd_jax.__file__).parent, tmp_path / "kd_jax", ignore=ignore_bytecode).rglob(
        "*.py"
    ):
        path.write_text("# A new comment.\n" + path.read_text("utf-8").replace("\n\n\n", "\n\n# Another.\n\n"), "utf-8")
    output = run_python("-c", LIBRARY_KEYS_SCRIPT + "print(kd_jax.__file__, keys, sep='\\n')", cwd=tmp_path)
    expected = [str(tmp_path / "kd_jax/__init__.py"), execute_notebook_source(LIBRARY_KEYS_SCRIPT, "keys")]
    assert output.splitlines()[-2:] == expected


def test_fingerprint_distinguishes_library_lambdas_of_one_scope(tmp_path, monkeypatch):
    (tmp_path / "lambdas.py").write_text("FUNCTIONS = lambda x: x + 1, lambda x: x - 1")
    monkeypatch.setattr(kd_jax, "__path__", [*kd_jax.__path__, str(tmp_path)])
    first_lambda, second_lambda = importlib.import_module("kd_jax.lambdas").FUNCTIONS
    assert compute_fingerprint(first_lambda) != compute_fingerprint(second_lambda)


@pytest.mark.parametrize(
    ("version_scope", "expected_changes"),
    [("kd_jax.losses", [True, True, False]), ("kd_jax.models", [True, False, True]), ("kd_jax.route", [False] * 3)],
)
def test_version_increment_changes_only_dependent_keys(version_scope, expected_changes, monkeypatch):
    hash_inputs = (training.fit, losses.soft_target_kl, models.build("small_4", 3))
    keys = list(map(compute_fingerprint, hash_inputs))
    monkeypatch.setitem(code_versions.VERSIONS, version_scope, code_versions.VERSIONS[version_scope] + 1)
    assert [compute_fingerprint(hash_input) != key for hash_input, key in zip(hash_inputs, keys)] == expected_changes


@pytest.mark.parametrize("version_scope", code_versions.VERSIONS)
def test_version_entry_names_existing_code(version_scope):
    assert version_scope.endswith(pkgutil.resolve_name(version_scope).__name__)
