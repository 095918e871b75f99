"""ONNX files, functions and NNX modules as teachers. Every model here is the same two-layer network."""

import json

import jax
import numpy as np
import onnx
import pytest
import scipy.special
from flax import nnx
from onnx import TensorProto, helper, numpy_helper

from kd_jax import distill, training, zoo
from kd_jax.errors import UserError
from kd_jax.fingerprint import compute_fingerprint

RNG = np.random.default_rng(0)
IMAGES = RNG.integers(256, size=(3, 4, 6, 3), dtype=np.uint8)
HIDDEN_KERNEL, HEAD_KERNEL = (RNG.normal(0, 0.3, shape).astype(np.float32) for shape in ((72, 5), (5, 2)))
METADATA = {"size": [4, 6], "mean": [0.1, 0.2, 0.3], "std": 0.5, "classes": ["cat", "dog"]}
EXPECTED_EMBEDDING = np.maximum(((IMAGES / 255 - [0.1, 0.2, 0.3]) / 0.5).reshape(3, -1) @ HIDDEN_KERNEL, 0)
EXPECTED_LOGITS = EXPECTED_EMBEDDING @ HEAD_KERNEL


def compute_embedding(x):
    return np.maximum(x.reshape(len(x), -1) @ HIDDEN_KERNEL, 0)


def compute_logits(x):
    return compute_embedding(x) @ HEAD_KERNEL


def write_onnx_file(
    path, shape=("batch", 4, 6, 3), activation="Identity", input_type=TensorProto.FLOAT, head_kernel=HEAD_KERNEL
):
    """Writes the network for NCHW input if `shape[1]` is 3, and otherwise for NHWC."""
    nodes = [
        helper.make_node("Cast", ["x"], ["float_x"], to=TensorProto.FLOAT),
        helper.make_node("Transpose", ["float_x"], ["nhwc"], perm=(0, 2, 3, 1) if shape[1] == 3 else (0, 1, 2, 3)),
        helper.make_node("Flatten", ["nhwc"], ["pixels"]),
        helper.make_node("MatMul", ["pixels", "hidden_kernel"], ["hidden"]),
        helper.make_node("Relu", ["hidden"], ["features"]),
        helper.make_node("Gemm", ["features", "head_kernel"], ["scores"]),
        helper.make_node(activation, ["scores"], ["y"]),
    ]
    graph = helper.make_graph(
        nodes,
        "network",
        [helper.make_tensor_value_info("x", input_type, shape)],
        [helper.make_tensor_value_info("y", TensorProto.FLOAT, (shape[0], 2))],
        [numpy_helper.from_array(HIDDEN_KERNEL, "hidden_kernel"), numpy_helper.from_array(head_kernel, "head_kernel")],
    )
    onnx.save(helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", 18)]), path)
    return path


class NnxClassifier(nnx.Module):
    def __init__(self):
        self.hidden_kernel, self.head_kernel = nnx.Param(HIDDEN_KERNEL), nnx.Param(HEAD_KERNEL)
        self.dropout = nnx.Dropout(0.5, rngs=nnx.Rngs(0))

    def __call__(self, x):
        embedding = self.dropout(nnx.relu(x.reshape(len(x), -1) @ self.hidden_kernel))
        return embedding @ self.head_kernel, embedding


@pytest.fixture(scope="module")
def onnx_path(tmp_path_factory):
    return write_onnx_file(tmp_path_factory.mktemp("onnx") / "teacher.onnx")


@pytest.fixture(scope="module")
def onnx_model(onnx_path):
    return zoo.open_model(onnx_path, metadata=METADATA)


@pytest.mark.parametrize("shape", [("batch", 4, 6, 3), (1, 3, 4, 6), (3, 4, 6, 3), ("batch", 3, "height", "width")])
def test_onnx_logits_match_numpy(shape, tmp_path):
    model = zoo.open_model(write_onnx_file(tmp_path / "teacher.onnx", shape), metadata=METADATA)
    np.testing.assert_allclose(zoo.logits_of(model, IMAGES), EXPECTED_LOGITS, atol=1e-4)


def test_onnx_embedding_is_input_of_last_linear_layer(onnx_model):
    np.testing.assert_allclose(zoo.embeddings_of(onnx_model, IMAGES), EXPECTED_EMBEDDING, atol=1e-4)


@pytest.mark.parametrize(
    ("activation", "expected"),
    [("Softmax", scipy.special.log_softmax(EXPECTED_LOGITS, 1)), ("Sigmoid", EXPECTED_LOGITS)],
)
def test_onnx_probabilities_are_converted_to_logits(activation, expected, tmp_path):
    path = write_onnx_file(tmp_path / "teacher.onnx", activation=activation)
    model = zoo.open_model(path, metadata=METADATA | {"multi_label": activation == "Sigmoid"})
    np.testing.assert_allclose(zoo.logits_of(model, IMAGES), expected, atol=1e-3)


def test_onnx_uint8_input_receives_unscaled_pixels(tmp_path):
    model = zoo.open_model(write_onnx_file(tmp_path / "teacher.onnx", input_type=TensorProto.UINT8))
    np.testing.assert_allclose(zoo.logits_of(model, IMAGES), compute_logits(IMAGES), rtol=1e-4)


def test_onnx_without_normalization_warns_about_default(onnx_path, caplog):
    zoo.open_model(onnx_path)
    assert "mean=(0.485, 0.456, 0.406)" in caplog.text


def test_onnx_byte_count_and_flops_match_weight_shapes(onnx_model):
    weight_count = HIDDEN_KERNEL.size + HEAD_KERNEL.size
    assert (zoo.count_variable_bytes(onnx_model), zoo.count_flops(onnx_model)) == (4 * weight_count, 2 * weight_count)


@pytest.mark.parametrize(("head_kernel", "is_equal"), [(HEAD_KERNEL, True), (-HEAD_KERNEL, False)])
def test_onnx_fingerprint_depends_on_content_only(head_kernel, is_equal, onnx_model, tmp_path):
    model = zoo.open_model(write_onnx_file(tmp_path / "other.onnx", head_kernel=head_kernel), metadata=METADATA)
    assert (compute_fingerprint(model) == compute_fingerprint(onnx_model)) == is_equal


@pytest.mark.parametrize(
    ("metadata", "message"),
    [
        ({"size": 8}, r"fails on images of \(height, width, channels\) \(8, 8, 3\)"),
        ({"classes": ["cat"]}, "1 classes, but the model has 2 logits"),
        ({"classes": ["cat", "cat"]}, "duplicate names: cat"),
        ({"classes": "ab"}, "classes must be a list"),
        ({"std": 0}, "std > 0"),
        ({"output": "z"}, "Valid values: y"),
        ({"layout": "CHW"}, "Unknown metadata layout"),
        ({"means": 0}, "Did you mean 'mean'"),
        ("missing.json", "Cannot read the metadata missing.json"),
    ],
)
def test_open_model_rejects_invalid_metadata(metadata, message, onnx_path):
    with pytest.raises(UserError, match=message):
        zoo.open_model(onnx_path, metadata=metadata)


@pytest.mark.parametrize(("shape", "message"), [(("batch", 3, 8, 3), '"layout"'), (("batch", 72), "must have 4 axes")])
def test_open_model_rejects_unusable_onnx_input(shape, message, tmp_path):
    with pytest.raises(UserError, match=message):
        zoo.open_model(write_onnx_file(tmp_path / "teacher.onnx", shape))


def test_open_model_rejects_corrupt_onnx_file(tmp_path):
    (tmp_path / "teacher.onnx").write_text("not a graph")
    with pytest.raises(UserError, match="Cannot read the ONNX file"):
        zoo.open_model(tmp_path / "teacher.onnx")


@pytest.mark.parametrize(
    ("source", "layout", "expected_embedding"),
    [
        (compute_logits, "NHWC", EXPECTED_LOGITS),
        (lambda x: compute_logits(x.transpose(0, 2, 3, 1)), "NCHW", EXPECTED_LOGITS),
        (lambda x: {"logits": compute_logits(x), "embedding": compute_embedding(x)}, "NHWC", EXPECTED_EMBEDDING),
        (lambda x: jax.jit(jax.numpy.matmul)(compute_embedding(x), HEAD_KERNEL), "NHWC", EXPECTED_LOGITS),
        (NnxClassifier(), "NHWC", EXPECTED_EMBEDDING),
    ],
)
def test_python_object_outputs_match_numpy(source, layout, expected_embedding):
    model = zoo.open_model(source, metadata=METADATA | {"layout": layout})
    outputs = zoo.map_model_batches(zoo.Model.__call__, model, IMAGES)
    np.testing.assert_allclose(np.hstack(outputs[:2]), np.hstack([EXPECTED_LOGITS, expected_embedding]), atol=1e-4)


def test_nnx_fingerprint_is_equal_for_equal_modules():
    models = [zoo.open_model(NnxClassifier(), metadata=METADATA) for _ in range(2)]
    assert compute_fingerprint(models[0]) == compute_fingerprint(models[1])


def test_function_fingerprint_depends_on_file_that_it_reads(tmp_path):
    fingerprints = set()
    for factor in "12":
        (tmp_path / "factor").write_text(factor)
        model = zoo.open_model(lambda x: x.mean((1, 2)) * int((tmp_path / "factor").read_text()), metadata={"size": 4})
        fingerprints.add(compute_fingerprint(model))
    assert len(fingerprints) == 2


def test_open_model_calls_referenced_factory_with_metadata_file(tmp_path):
    (tmp_path / "teacher.py").write_text("def create_teacher():\n    return lambda x: x[:, 0, 0]\n")
    (tmp_path / "teacher.json").write_text(json.dumps({"size": [4, 6]}))
    model = zoo.open_model(f"{tmp_path}/teacher.py:create_teacher", metadata=tmp_path / "teacher.json")
    np.testing.assert_allclose(zoo.logits_of(model, IMAGES), IMAGES[:, 0, 0] / 255, atol=1e-6)


@pytest.mark.parametrize(
    ("source", "message"),
    [(lambda x: x, r"expected an output of shape \[2, N\]"), (lambda x: x[:, 0, 0] * np.nan, "not finite"), (3, "int")],
)
def test_open_model_rejects_invalid_python_object(source, message):
    with pytest.raises(UserError, match=message):
        zoo.open_model(source, metadata={"size": 4})


def test_save_rejects_external_model(onnx_model, tmp_path):
    with pytest.raises(UserError, match=r"Saving requires .*teacher\.onnx is an external model"):
        zoo.save(onnx_model, tmp_path / "model")


def test_gradient_rejects_external_model(onnx_model):
    with pytest.raises(UserError, match="gradient with respect to the images"):
        jax.eval_shape(jax.grad(lambda x: onnx_model(x).logits.sum()), IMAGES / 255)


@pytest.fixture(scope="module")
def external_teacher_outputs(digits):
    """The outputs of a nearest-mean classifier in NumPy."""
    pixels = digits.train.images.reshape(len(digits.train), -1) / 255
    class_means = np.stack([pixels[digits.train.labels == label].mean(0) for label in range(10)])
    teacher = zoo.open_model(
        lambda x: -4 * ((x.reshape(len(x), 1, -1) - class_means) ** 2).sum(2),
        metadata={"size": 8, "channels": 1, "classes": digits.train.classes},
    )
    return distill.study(teacher, digits.train)


def test_save_rejects_probe_on_external_teacher(external_teacher_outputs, tmp_path):
    with pytest.raises(UserError, match="external model"):
        zoo.save(distill.fit_probe(external_teacher_outputs, "teacher_1nn"), tmp_path / "model")


def test_feature_map_loss_rejects_external_teacher(external_teacher_outputs, create_model):
    with pytest.raises(UserError, match="the teacher returns 0"):
        distill.distil(create_model(), external_teacher_outputs, "at")


def test_online_external_teacher_receives_each_training_batch(create_model, tiny_model_name, digits):
    batch_sizes = []

    def record_batch(x):
        batch_sizes.append(len(x))
        return x[:, 0, :, 0]

    teacher_outputs = distill.study(zoo.open_model(record_batch, metadata={"size": 8, "channels": 1}), digits.train)
    batch_sizes.clear()
    plan = training.Plan(steps=3, batch_size=32, optimizer="sgd")
    distill.distil(create_model(tiny_model_name), teacher_outputs, "embedding", plan=plan, online=True)
    assert batch_sizes == [32] * 3
