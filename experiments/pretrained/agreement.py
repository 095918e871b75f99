"""Compares imported models with timm and transformers, and exits with status 1 if any differs by over `TOLERANCE`.

    pip install torch timm transformers
    python experiments/pretrained/agreement.py [MODEL ...]

A MODEL is a hub name, or a timm architecture or a key of `TRANSFORMERS_CONFIGS`, which get random weights. Each runs
at its native size and, after `fold_batch_norm`, at a second, non-square size. An error is the largest
absolute difference of the logits, the embedding or the last feature map, over that array's largest magnitude.
"""

import argparse
import sys
import tempfile
from pathlib import Path

import jax
import numpy as np
import timm
import torch

from kd_jax import zoo

TOLERANCE = 1e-4
CLASS_COUNT = 7
HUB_NAMES = (
    "timm/mobilenetv2_100.ra_in1k",
    "timm/mobilenetv3_small_100.lamb_in1k",
    "timm/mobilenetv4_conv_small.e2400_r224_in1k",
    "timm/efficientnet_b0.ra_in1k",
    "timm/resnet18.a1_in1k",
    "timm/resnet50.a1_in1k",
    "timm/convnext_tiny.in12k_ft_in1k",
    "timm/vit_small_patch16_224.augreg_in21k_ft_in1k",
    "facebook/dinov2-small",
    "facebook/dinov2-base",
    "google/vit-base-patch16-224",
    "microsoft/resnet-50",
)
TIMM_ARCHITECTURES = (
    *("mobilenetv2_050", "mobilenetv2_110d"),
    *("mobilenetv3_large_100", "tf_mobilenetv3_small_075"),
    *("mobilenetv4_conv_small_050", "mobilenetv4_conv_medium"),
    *("efficientnet_b1", "tf_efficientnet_lite0", "tf_efficientnetv2_b0"),
    *("resnet26d", "resnet10t", "seresnet18", "resnext50_32x4d"),
    *("convnext_atto", "convnext_femto_ols", "convnextv2_atto"),
    *(
        "vit_tiny_patch16_224",
        "deit3_small_patch16_224",
        "vit_small_patch14_reg4_dinov2",
        "vit_xsmall_patch16_clip_224",
    ),
)
_TINY_TRANSFORMER = {"hidden_size": 48, "num_hidden_layers": 4, "num_attention_heads": 3, "image_size": 64}
_TINY_RESNET = {"embedding_size": 16, "hidden_sizes": [16, 32, 48, 64], "depths": [1, 2, 2, 1]}
# The model class and the config arguments.
TRANSFORMERS_CONFIGS = {
    "vit_classifier": ("ViTForImageClassification", _TINY_TRANSFORMER | {"patch_size": 8, "intermediate_size": 80}),
    "vit_backbone": ("ViTModel", _TINY_TRANSFORMER | {"patch_size": 16, "qkv_bias": False}),
    "dinov2_classifier": ("Dinov2ForImageClassification", _TINY_TRANSFORMER | {"patch_size": 8}),
    "dinov2_backbone": ("Dinov2Model", _TINY_TRANSFORMER | {"patch_size": 16, "mlp_ratio": 2}),
    "resnet_basic": ("ResNetForImageClassification", _TINY_RESNET | {"layer_type": "basic"}),
    "resnet_backbone": ("ResNetModel", _TINY_RESNET | {"downsample_in_bottleneck": True}),
}


def randomize_weights(network):
    """Perturbs every parameter, so that no branch is zero, and fits the BatchNorm statistics to random images."""
    for parameter in network.parameters():
        parameter += torch.randn_like(parameter) * (0.2 if parameter.ndim == 1 else 0.02)
    batch_norms = [module for module in network.modules() if isinstance(module, torch.nn.BatchNorm2d)]
    if batch_norms:
        for module in batch_norms:
            module.momentum = 1.0
        network.train()(torch.randn(8, 3, 64, 64) * torch.linspace(0.5, 2, 8)[:, None, None, None])
        # A channel of near-zero variance would amplify rounding errors, to 1e-3 between float32 and float64 outputs.
        for module in batch_norms:
            module.running_var += 0.25


def load_timm_network(model_name, directory):
    """Returns the network and its source for `zoo.open_model`. Random weights are saved in `directory`."""
    options = {"dynamic_img_size": True} if "vit" in model_name or "deit" in model_name else {}
    if "/" in model_name:
        return timm.create_model(f"hf-hub:{model_name}", pretrained=True, **options), model_name
    network = timm.create_model(model_name, num_classes=CLASS_COUNT, **options)
    randomize_weights(network)
    timm.models.save_for_hf(network, directory, safe_serialization=True)
    return network, directory


def run_timm_network(network, images):
    """Returns the logits, the embedding and the last feature map, as [B, H * W, C], of NCHW `images`."""
    features = network.forward_features(images)
    tokens = features[:, network.num_prefix_tokens :] if features.ndim == 3 else features.flatten(2).mT
    return network.forward_head(features), network.forward_head(features, pre_logits=True), tokens


def load_transformers_network(model_name, directory):
    """Returns the network and its source for `zoo.open_model`. Random weights are saved in `directory`."""
    import transformers  # Slow to import.

    if "/" in model_name:
        return getattr(
            transformers, transformers.AutoConfig.from_pretrained(model_name).architectures[0]
        ).from_pretrained(model_name), model_name
    class_name, config_arguments = TRANSFORMERS_CONFIGS[model_name]
    network_class = getattr(transformers, class_name)
    network = network_class(network_class.config_class(num_labels=CLASS_COUNT, **config_arguments))
    randomize_weights(network)
    network.save_pretrained(directory)
    transformers.ViTImageProcessor(size={"height": 64, "width": 64}).save_pretrained(directory)
    return network, directory


def run_transformers_network(network, images):
    """Returns the logits, the embedding and the last feature map, as [B, H * W, C], of NCHW `images`."""
    options = {"interpolate_pos_encoding": True} if network.config.model_type == "vit" else {}
    features = network.base_model(images, **options).last_hidden_state
    if features.ndim == 4:
        embedding, tokens = features.mean((2, 3)), features.flatten(2).mT
    else:
        embedding, tokens = features[:, 0], features[:, 1:]
    if not hasattr(network, "classifier"):
        return embedding[:, :0], embedding, tokens
    embeddings = []
    with network.classifier.register_forward_pre_hook(lambda _, inputs: embeddings.append(inputs[0].flatten(1))):
        return network(images, **options).logits, embeddings[0], tokens


def compute_error(model, images, expected_arrays):
    """Returns the largest relative error of the logits, the embedding and the last feature map."""
    outputs = jax.jit(model.module.apply)(model.variables, images)
    actual_arrays = (outputs.logits, outputs.embedding, outputs.features[-1])
    return np.max(
        [
            np.abs(np.reshape(actual, expected.shape) - expected).max() / np.abs(expected).max()
            for actual, expected in zip(actual_arrays, (tensor.numpy() for tensor in expected_arrays))
            if expected.size
        ]
    )


@torch.no_grad()
def measure_errors(model_name, directory):
    """Returns the error at the native size, and that of the folded model at a second size."""
    is_from_timm = model_name.startswith("timm/") or not ("/" in model_name or model_name in TRANSFORMERS_CONFIGS)
    torch.manual_seed(0)
    network, source = (load_timm_network if is_from_timm else load_transformers_network)(model_name, directory)
    run_network = run_timm_network if is_from_timm else run_transformers_network
    model = zoo.open_model(source)
    non_square_size = (
        (5 * patch_size, 7 * patch_size) if (patch_size := getattr(model.module, "patch", 0)) else (72, 101)
    )
    errors = []
    for variant, image_size in (
        (model, model.preprocessing.input_shape[:2]),
        (zoo.fold_batch_norm(model), non_square_size),
    ):
        images = np.random.default_rng(0).normal(size=(1, *image_size, 3)).astype(np.float32)
        expected_arrays = run_network(network.eval(), torch.from_numpy(images).permute(0, 3, 1, 2))
        errors.append(compute_error(variant, images, expected_arrays))
    return errors


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="*", default=[*HUB_NAMES, *TIMM_ARCHITECTURES, *TRANSFORMERS_CONFIGS])
    model_names, errors = parser.parse_args().models, []
    print("| Model | Native size | Second size, folded |\n|---|---|---|")
    for model_name in model_names:
        with tempfile.TemporaryDirectory() as directory:
            errors += measure_errors(model_name, Path(directory))
        print(f"| `{model_name}` | {errors[-2]:.0e} | {errors[-1]:.0e} |", flush=True)
    sys.exit(0 if np.max(errors) <= TOLERANCE else 1)


if __name__ == "__main__":
    main()
