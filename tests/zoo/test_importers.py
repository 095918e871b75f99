"""Importing generated checkpoints, from local directories and from a mock of the hub client."""

import json
import pickle
import sys
from pathlib import Path
from unittest import mock

import huggingface_hub
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy
from huggingface_hub.errors import RemoteEntryNotFoundError

from kd_jax import data, zoo
from kd_jax.errors import UserError
from kd_jax.zoo import importers
from kd_jax.zoo.importers import weights_file

MODEL_ARGS = {"layers": [1, 1, 1, 1], "in_chans": 1, "global_pool": "avg", "drop_rate": 0.1, "output_stride": 32}
PRETRAINED_CFG = {"input_size": [3, 32, 48], "crop_pct": 0.8, "mean": [0.5], "std": [0.2], "classifier": "fc"}
CONFIG = {"architecture": "resnet18", "num_classes": 3, "model_args": MODEL_ARGS, "pretrained_cfg": PRETRAINED_CFG}


@pytest.fixture(scope="module")
def state_dict():
    """The arrays of timm's ResNet with `MODEL_ARGS`."""
    layers = [("conv1", "bn1", (64, 1, 7, 7))]
    for stage, (input_width, output_width) in enumerate([(64, 64), (64, 128), (128, 256), (256, 512)], 1):
        prefix = f"layer{stage}.0"
        layers.append((f"{prefix}.conv1", f"{prefix}.bn1", (output_width, input_width, 3, 3)))
        layers.append((f"{prefix}.conv2", f"{prefix}.bn2", (output_width, output_width, 3, 3)))
        if stage > 1:
            layers.append((f"{prefix}.downsample.0", f"{prefix}.downsample.1", (output_width, input_width, 1, 1)))
    shapes = {"fc.weight": (3, 512), "fc.bias": (3,)}
    for conv_name, norm_name, shape in layers:
        shapes |= {f"{conv_name}.weight": shape, f"{norm_name}.num_batches_tracked": (1,)}
        shapes |= {
            f"{norm_name}.{array_name}": shape[:1] for array_name in ("weight", "bias", "running_mean", "running_var")
        }
    rng = np.random.default_rng(0)
    return {array_name: rng.random(shape, np.float32) for array_name, shape in shapes.items()}


@pytest.fixture(scope="module")
def weights_path(state_dict, tmp_path_factory):
    path = tmp_path_factory.mktemp("weights") / "model.safetensors"
    safetensors.numpy.save_file(state_dict, path)
    return path


@pytest.fixture
def write_repository(weights_path, tmp_path):
    def write_files(arrays=None, **overrides):
        (tmp_path / "config.json").write_text(json.dumps(CONFIG | overrides))
        if arrays is None:
            (tmp_path / "model.safetensors").hardlink_to(weights_path)
        else:
            safetensors.numpy.save_file(arrays, tmp_path / "model.safetensors")
        return tmp_path

    return write_files


@pytest.fixture
def pytorch_repository(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(CONFIG))
    (tmp_path / "pytorch_model.bin").touch()
    return tmp_path


@pytest.fixture
def mock_download(monkeypatch, tmp_path):
    """Replaces the hub client with one that has an empty cache, and serves the files in `tmp_path`."""

    def download_file(repository, filename, revision):
        if not (tmp_path / filename).exists():
            raise RemoteEntryNotFoundError("404", response=mock.MagicMock())
        return str(tmp_path / filename)

    download_mock = mock.Mock(side_effect=download_file)
    monkeypatch.setattr(huggingface_hub, "try_to_load_from_cache", mock.Mock(return_value=None))
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download_mock)
    return download_mock


def test_import_applies_supported_model_args(write_repository, state_dict):
    model = zoo.open_model(write_repository())
    assert list(map(len, model.module.units)) == [1, 1, 1, 1]
    assert model.preprocessing.input_shape == (32, 48, 1)
    kernel = model.variables["params"]["block3"]["unit0_conv1"]["kernel"]
    np.testing.assert_array_equal(kernel, np.einsum("oihw->hwio", state_dict["layer4.0.conv2.weight"]))


@pytest.mark.parametrize(
    ("label_names", "expected"),
    [
        (["cat", "dog", "bus"], ("cat", "dog", "bus")),
        ({"2": "bus", "0": "cat"}, ("cat", "unnamed_1", "bus")),
        (["crane", "dog", "crane"], ("crane_0", "dog", "crane_2")),
    ],
)
def test_import_reads_label_names(label_names, expected, write_repository):
    assert zoo.open_model(write_repository(label_names=label_names)).classes == expected


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"architecture": "vit_tiny"}, "Unknown timm architecture 'vit_tiny'"),
        ({"global_pool": "max"}, "global_pool='max'"),
        ({"model_args": {"global_pool": "avgmax"}}, "model_args.global_pool='avgmax'"),
        ({"model_args": {"block_args": {"attn_layer": "eca"}}}, "model_args.block_args={'attn_layer': 'eca'}"),
        ({"model_args": {"output_stride": 8}}, "model_args.output_stride=8 is unsupported; expected 32"),
        ({"model_args": {"in_chans": 4}}, "model_args.in_chans=4"),
        ({"model_args": {"norm_layer": "groupnorm"}}, "model_args.norm_layer='groupnorm'"),
        ({"architecture": "mobilenetv2_100", "model_args": {"pad_type": "valid"}}, "model_args.pad_type='valid'"),
        ({"pretrained_cfg": PRETRAINED_CFG | {"crop_mode": "border"}}, "crop_mode='border'"),
        ({"pretrained_cfg": PRETRAINED_CFG | {"mean": [0.5, 0.5, 0.5]}}, "channels=1"),
        ({"label_names": ["cat"]}, "has 1 class names, but its head has 3 outputs"),
        ({"num_classes": 5}, "num_classes=5, but its head has 3 outputs"),
    ],
)
def test_import_rejects_unsupported_timm_config(overrides, message, write_repository):
    with pytest.raises(UserError, match=message):
        zoo.open_model(write_repository(**overrides))


def test_import_rejects_unused_arrays(write_repository, state_dict):
    with pytest.raises(UserError, match=r"does not use the arrays layer1\.0\.se\.conv\.weight"):
        zoo.open_model(write_repository(state_dict | {"layer1.0.se.conv.weight": np.zeros(1)}))


@pytest.mark.parametrize(("setting_name", "setting_value"), [("use_swiglu_ffn", True), ("hidden_act", "relu")])
def test_import_rejects_unsupported_dinov2_config(setting_name, setting_value, tmp_path):
    config = {"model_type": "dinov2", "hidden_size": 384, "num_hidden_layers": 12, setting_name: setting_value}
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(UserError, match=f"{setting_name}={setting_value!r} is unsupported"):
        zoo.import_pretrained(tmp_path)


class FakeTensor:
    def __init__(self, array):
        self.numpy = lambda: array
        self.detach = self.float = lambda: self


@pytest.fixture
def mock_torch(monkeypatch):
    torch = mock.MagicMock(is_tensor=lambda value: isinstance(value, FakeTensor))
    monkeypatch.setitem(sys.modules, "torch", torch)
    return torch


def test_import_reads_pytorch_file_with_weights_only(pytorch_repository, state_dict, mock_torch):
    mock_torch.load.return_value = {array_name: FakeTensor(array) for array_name, array in state_dict.items()}
    model = zoo.open_model(pytorch_repository)
    expected_path = pytorch_repository / "pytorch_model.bin"
    mock_torch.load.assert_called_once_with(expected_path, map_location="cpu", weights_only=True)
    np.testing.assert_array_equal(model.variables["params"]["head"]["kernel"], state_dict["fc.weight"].T)


@pytest.mark.parametrize(
    ("key", "prefix"), [("model", ""), ("state_dict", "module."), ("model_state_dict", "_orig_mod.module.")]
)
def test_load_arrays_unwraps_training_checkpoint(key, prefix, mock_torch):
    tensors = {f"{prefix}fc.weight": FakeTensor(1), f"{prefix}bn.bias": FakeTensor(2)}
    mock_torch.load.return_value = {"epoch": 3, key: tensors}
    assert weights_file.load_arrays(Path("weights.pth")) == {"fc.weight": 1, "bn.bias": 2}


@pytest.mark.parametrize(
    ("load_result", "message"),
    [
        ([1, 2], "must contain a state dict, got a list"),
        ({"epoch": 3, "weights": {}}, "non-tensor entries epoch, weights"),
        (pickle.UnpicklingError("Unsupported global"), "contains Python objects whose loading could run code"),
    ],
)
def test_load_arrays_rejects_file_without_state_dict(load_result, message, mock_torch):
    mock_torch.load.side_effect = [load_result]
    with pytest.raises(UserError, match=message):
        weights_file.load_arrays(Path("weights.pth"))


def test_import_converts_bfloat16_weights_to_float32(write_repository, state_dict):
    model = zoo.open_model(
        write_repository({array_name: array.astype(jnp.bfloat16) for array_name, array in state_dict.items()})
    )
    assert {array.dtype for array in jax.tree.leaves(model.variables)} == {np.dtype(np.float32)}


def test_import_weights_file_takes_class_count_from_head(write_repository, weights_path):
    repository = write_repository(num_classes=2, label_names=["cat", "dog"])
    model = importers.import_weights_file(weights_path, str(repository))
    assert (model.module.outputs, model.classes, model.preprocessing.input_shape) == (3, (), (32, 48, 1))


def test_import_weights_file_uses_imagenet_preprocessing_for_timm_name(state_dict, tmp_path):
    path = tmp_path / "weights.safetensors"
    safetensors.numpy.save_file(state_dict | {"conv1.weight": np.zeros((64, 3, 7, 7), np.float32)}, path)
    expected = zoo.Preprocessing(
        data.Geometry(256, 256, 3, "crop"), (0.485, 0.456, 0.406), (0.229, 0.224, 0.225), 0.875
    )
    assert importers.import_weights_file(path, "resnet18").preprocessing == expected


@pytest.mark.parametrize(
    ("architecture", "message"),
    [
        ("resnet_20", "as resnet_20: its weights lack the array layer1.1.conv1.weight"),
        ("efficientnet_b0", "lack the array conv_stem.weight"),
        ("swin_tiny_patch4_window7_224", "Unknown timm architecture 'swin_tiny"),
    ],
)
def test_import_weights_file_rejects_other_architecture(architecture, message, weights_path):
    with pytest.raises(UserError, match=message):
        importers.import_weights_file(weights_path, architecture)


@pytest.fixture
def import_transformers_resnet(tmp_path):
    """Returns a function that imports a ResNet of one unit, with the given processor and config entries."""
    stem_name = "resnet.embedder.embedder"
    shapes = {f"{stem_name}.convolution.weight": (2, 3, 7, 7), "classifier.1.weight": (2, 2), "classifier.1.bias": (2,)}
    norm_names = [f"{stem_name}.normalization"]
    for index in range(2):
        layer_name = f"resnet.encoder.stages.0.layers.0.layer.{index}"
        shapes[f"{layer_name}.convolution.weight"] = (2, 2, 3, 3)
        norm_names.append(f"{layer_name}.normalization")
    shapes |= {
        f"{norm_name}.{array_name}": (2,)
        for norm_name in norm_names
        for array_name in ("weight", "bias", "running_mean", "running_var")
    }
    arrays = {array_name: np.ones(shape, np.float32) for array_name, shape in shapes.items()}
    safetensors.numpy.save_file(arrays, tmp_path / "model.safetensors")

    def import_model(processor_config, **config):
        (tmp_path / "config.json").write_text(json.dumps({"model_type": "resnet", **config}))
        (tmp_path / "preprocessor_config.json").write_text(
            json.dumps({"image_mean": [0], "image_std": [1], **processor_config})
        )
        return importers.import_repository(tmp_path)

    return import_model


@pytest.mark.parametrize(
    ("processor", "expected"),
    [
        ({"size": 224}, (224, 224, "stretch")),
        ({"size": 224, "crop_pct": 0.875}, (256, 224, "crop")),
        ({"size": {"shortest_edge": 384}, "crop_pct": 0.875}, (384, 384, "stretch")),
        ({"size": {"shortest_edge": 256}, "do_center_crop": True, "crop_size": 224}, (256, 224, "crop")),
        ({"size": {"height": 256, "width": 256}, "do_center_crop": True, "crop_size": 224}, (256, 224, "stretch")),
    ],
)
def test_import_reads_image_processor(processor, expected, import_transformers_resnet):
    preprocessing = import_transformers_resnet(processor).preprocessing
    assert (preprocessing.geometry.height, preprocessing.input_shape[0], preprocessing.geometry.resize) == expected


@pytest.mark.parametrize(
    ("id2label", "expected"), [({"1": "dog", "0": "cat"}, ("cat", "dog")), ({"0": "LABEL_0", "1": "LABEL_1"}, ())]
)
def test_import_reads_id2label(id2label, expected, import_transformers_resnet):
    assert import_transformers_resnet({"size": 8}, id2label=id2label).classes == expected


def test_import_reads_multi_label_problem_type(import_transformers_resnet):
    assert import_transformers_resnet({"size": 8}, problem_type="multi_label_classification").multi_label


@pytest.mark.parametrize("is_on_hub", [False, True])
def test_open_model_without_torch_reports_required_extra(is_on_hub, pytorch_repository, mock_download, monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    with pytest.raises(UserError, match=r"Only PyTorch can read .*pytorch_model\.bin.*\[torch\] extra"):
        zoo.open_model("owner/name" if is_on_hub else pytorch_repository)


def test_open_model_passes_revision_to_hub_client(write_repository, mock_download):
    write_repository()
    zoo.open_model("owner/name@refs/pr/1")
    expected = [
        mock.call("owner/name", filename, revision="refs/pr/1") for filename in ("config.json", "model.safetensors")
    ]
    assert mock_download.call_args_list == expected
    assert huggingface_hub.try_to_load_from_cache.call_args_list == expected


def test_directory_named_like_owner_does_not_shadow_hub_name(write_repository, mock_download, monkeypatch):
    monkeypatch.chdir(write_repository())
    Path("timm").mkdir()
    assert zoo.open_model("timm/resnet18.a1_in1k").module.outputs == 3


def test_existing_path_takes_precedence_over_hub_name(mock_download, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    Path("runs/empty").mkdir(parents=True)
    with pytest.raises(UserError, match="runs/empty is not a saved model"):
        zoo.open_model("runs/empty")
    mock_download.assert_not_called()


def test_failed_download_reports_missing_path_and_hub_error(mock_download):
    mock_download.side_effect = ConnectionError()
    with pytest.raises(UserError, match=r"runs/typo is not an existing path.*hub failed \(ConnectionError\)"):
        zoo.open_model("runs/typo")


def test_hub_repository_without_config_reports_missing_path_and_config(mock_download):
    with pytest.raises(UserError, match="runs/typo is not an existing path, and the Hugging Face hub has no config"):
        importers.import_repository("runs/typo")
