"""Runs tiny timm and transformers networks, and writes their outputs to tests/zoo/reference_outputs.json.

    pip install torch timm transformers
    python experiments/pretrained/write_test_references.py

tests/zoo/test_importer_outputs.py samples the same weights, and compares the imported networks without PyTorch.
"""

import json
import runpy
import tempfile
from pathlib import Path

import agreement
import safetensors.torch
import timm
import torch
import transformers

TEST_DIRECTORY = Path(__file__).parents[2] / "tests" / "zoo"
CLASS_COUNT = 3
# One axis is even and one is odd. Transformer inputs are multiples of the patch size, and not the native size.
CONVOLUTION_IMAGE_SIZE, TRANSFORMER_IMAGE_SIZE = (36, 67), (16, 48)

_TIMM_VIT = {"embed_dim": 16, "depth": 2, "num_heads": 2, "patch_size": 8, "img_size": 32, "dynamic_img_size": True}
_CONVNEXT = {"depths": [1, 1, 1, 1], "dims": [8, 8, 16, 16]}
TIMM_MODEL_ARGS = {
    "mobilenetv3_small_050": {},
    "mobilenetv4_conv_small_035": {},
    "tf_efficientnetv2_b0": {"channel_multiplier": 0.25},
    "seresnext26d_32x4d": {
        "layers": [2, 1, 1, 1],
        "channels": [16, 16, 16, 16],
        "cardinality": 4,
        "base_width": 8,
        "stem_width": 4,
    },
    "convnext_atto_ols": _CONVNEXT,
    "convnextv2_tiny": _CONVNEXT,
    "vit_small_patch14_reg4_dinov2": _TIMM_VIT,
    "vit_base_patch16_clip_quickgelu_224": _TIMM_VIT,
}
# The units that remain in the stages of the MobileNets, by default the first.
UNIT_INDICES = {"mobilenetv3_small_050": {2: (0, 1)}, "mobilenetv4_conv_small_035": {0: (0, 1), 1: (0, 1), 2: (0, 5)}}

_TRANSFORMER = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "image_size": 32, "patch_size": 8}
_RESNET = {"embedding_size": 8, "hidden_sizes": [16, 32], "depths": [1, 1], "downsample_in_bottleneck": True}
TRANSFORMERS_CONFIGS = {
    "ViTForImageClassification": _TRANSFORMER | {"intermediate_size": 24},
    "Dinov2ForImageClassification": _TRANSFORMER,
    "ResNetForImageClassification": _RESNET,
}

sample_reference_inputs = runpy.run_path(str(TEST_DIRECTORY / "reference_inputs.py"))["sample_reference_inputs"]


def list_array_shapes(state_dict):
    """Returns the shape of each array that affects inference."""
    return {array_name: list(array.shape) for array_name, array in state_dict.items() if array.ndim}


def compute_outputs(run_network, network, images):
    """Returns the logits, and the first position of the last feature map, for uint8 `images` scaled to [-1, 1)."""
    logits, _, tokens = run_network(network.eval(), torch.from_numpy(images).permute(0, 3, 1, 2) / 128 - 1)
    outputs = {"logits": logits, "first_token": tokens[:, 0, :4]}
    return {
        output_name: [[float(f"{element:.7g}") for element in row] for row in array.tolist()]
        for output_name, array in outputs.items()
    }


def create_timm_reference(architecture, model_args):
    """Returns the config, array shapes, image size and outputs of a timm network."""
    network = timm.create_model(architecture, num_classes=CLASS_COUNT, **model_args)
    if hasattr(network, "conv_stem"):
        for stage_index, units in enumerate(network.blocks):
            unit_indices = UNIT_INDICES.get(architecture, {}).get(stage_index, (0,))
            network.blocks[stage_index] = torch.nn.Sequential(*(units[index] for index in unit_indices))
    shapes = list_array_shapes(network.state_dict())
    image_size = TRANSFORMER_IMAGE_SIZE if architecture.startswith("vit") else CONVOLUTION_IMAGE_SIZE
    images, arrays = sample_reference_inputs(shapes, image_size)
    for array_name, array in arrays.items():
        network.state_dict()[array_name].copy_(torch.from_numpy(array))
    pretrained_cfg = {"input_size": [3, 32, 32], "crop_pct": 1.0, "mean": [0.5], "std": [0.5]}
    config = {
        "architecture": architecture,
        "num_classes": CLASS_COUNT,
        "model_args": model_args,
        "pretrained_cfg": pretrained_cfg,
    }
    outputs = compute_outputs(agreement.run_timm_network, network, images)
    return {"config": config, "image_size": image_size, **outputs, "shapes": shapes}


def create_transformers_reference(class_name, config_arguments):
    """Returns the config, array shapes, image size and outputs of a transformers network."""
    network_class = getattr(transformers, class_name)
    image_size = TRANSFORMER_IMAGE_SIZE if "patch_size" in config_arguments else CONVOLUTION_IMAGE_SIZE
    with tempfile.TemporaryDirectory() as directory:
        # The array names that `save_pretrained` writes differ from the module names.
        network_class(network_class.config_class(num_labels=CLASS_COUNT, **config_arguments)).save_pretrained(directory)
        weights_path = Path(directory, "model.safetensors")
        shapes = list_array_shapes(safetensors.torch.load_file(weights_path))
        images, arrays = sample_reference_inputs(shapes, image_size)
        safetensors.torch.save_file(
            {array_name: torch.from_numpy(array) for array_name, array in arrays.items()}, weights_path
        )
        outputs = compute_outputs(agreement.run_transformers_network, network_class.from_pretrained(directory), images)
        config = json.loads(Path(directory, "config.json").read_text())
    return {"config": config, "image_size": image_size, **outputs, "shapes": shapes}


@torch.no_grad()
def main():
    references = {
        architecture: create_timm_reference(architecture, model_args)
        for architecture, model_args in TIMM_MODEL_ARGS.items()
    }
    references |= {
        reference_name: create_transformers_reference(reference_name, config)
        for reference_name, config in TRANSFORMERS_CONFIGS.items()
    }
    lines = [
        f'"{reference_name}": {json.dumps(reference, separators=(",", ":"))}'
        for reference_name, reference in references.items()
    ]
    (TEST_DIRECTORY / "reference_outputs.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    main()
