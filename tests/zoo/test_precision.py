import flax.linen as nn
import jax
import numpy as np
import pytest

from kd_jax import data, models, parallel, zoo
from kd_jax.errors import UserError

PREPROCESSING = zoo.Preprocessing(data.Geometry(4, 4, 1))
RGB_IMAGES = np.zeros((4, 4, 4, 3), np.uint8)
SMALL_NETWORK = models.build("small_2", 3)
HIGHEST_PRECISION = (jax.lax.Precision.HIGHEST,) * 2


def list_precisions(model, primitive_name):
    """Traces `model`, and returns the precision of each `primitive_name` operation."""
    with parallel.disable_cpu_kernels():
        jaxpr = jax.make_jaxpr(lambda model: model(RGB_IMAGES))(model)
    return [equation.params["precision"] for equation in jaxpr.eqns if equation.primitive.name == primitive_name]


@pytest.mark.parametrize(("backend", "expected"), [("cpu", "float32"), ("gpu", "bfloat16"), ("tpu", "bfloat16")])
def test_build_resolves_auto_dtype_by_backend(backend, expected, monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: backend)
    assert models.build("small_2", dtype="auto").dtype == expected


def test_build_rejects_unknown_dtype():
    with pytest.raises(UserError, match="precision 'float16'"):
        models.build("small_2", dtype="float16")


def test_replace_head_resolves_auto_dtype(monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    model = zoo.Model(SMALL_NETWORK, {"params": {}}, PREPROCESSING)
    assert zoo.replace_head(model, (), dtype="auto").module.dtype == "bfloat16"


def test_set_precision_converts_probed_backbone():
    model = zoo.create_abstract_model(models.Probed(3, backbone=SMALL_NETWORK), PREPROCESSING)
    features = zoo.set_precision(model, "bfloat16").infer_output_shapes().features
    assert [feature_map.dtype for feature_map in features] == ["bfloat16"] * 3


def test_set_precision_converts_backbone_and_branches():
    model = zoo.Model(models.Branched(trunk=SMALL_NETWORK, tails=(SMALL_NETWORK, SMALL_NETWORK)), {}, PREPROCESSING)
    module = zoo.set_precision(model, "bfloat16").module
    assert [network.dtype for network in (module.trunk, *module.tails)] == ["bfloat16"] * 3


def test_set_precision_leaves_custom_module_unchanged():
    module = nn.Dense(3, dtype="float32")
    assert zoo.set_precision(zoo.Model(module, {}, PREPROCESSING), "bfloat16").module is module


@pytest.mark.parametrize(("dtype", "expected"), [("float32", HIGHEST_PRECISION), ("bfloat16", None)])
def test_map_batches_uses_highest_precision_for_float32_only(dtype, expected):
    model, precisions = zoo.create_abstract_model(SMALL_NETWORK.clone(dtype=dtype), PREPROCESSING), []

    def record_precisions(_, batch):
        precisions.extend(list_precisions(model, "conv_general_dilated"))
        return batch

    with jax.default_matmul_precision(None):
        zoo.map_batches(record_precisions, (), RGB_IMAGES, 4)
    assert precisions == [expected] * 5


def test_luma_and_head_always_use_highest_precision():
    model = zoo.create_abstract_model(SMALL_NETWORK.clone(dtype="bfloat16"), PREPROCESSING)
    with jax.default_matmul_precision(None):
        assert list_precisions(model, "dot_general") == [HIGHEST_PRECISION] * 2
