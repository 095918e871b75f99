"""PyTorch equivalents of the networks that the benchmarks use. Each returns (logits, embedding)."""

import json

import safetensors.torch
import timing
import torch
from torch import nn
from torch.nn import functional

DEVICE = "cuda" if timing.ON_GPU else "cpu"


def create_conv(in_channels, out_channels, kernel_size=3, stride=1, groups=1):
    """Returns a convolution without bias, padded by `kernel_size // 2`."""
    return nn.Conv2d(in_channels, out_channels, kernel_size, stride, kernel_size // 2, groups=groups, bias=False)


def create_conv_norm_relu(in_channels, out_channels, kernel_size=3, stride=1, groups=1):
    """Returns a list of a `create_conv` layer, a BatchNorm and a ReLU."""
    return [
        create_conv(in_channels, out_channels, kernel_size, stride, groups),
        nn.BatchNorm2d(out_channels),
        nn.ReLU(inplace=True),
    ]


class Classifier(nn.Module):
    def __init__(self, layers, width, num_classes):
        super().__init__()
        self.body, self.head = nn.Sequential(*layers), nn.Linear(width, num_classes)

    def forward(self, x):
        with torch.autocast(DEVICE, torch.bfloat16, enabled=timing.ON_GPU):
            embedding = self.body(x).mean((2, 3))
            return self.head(embedding).float(), embedding.float()


class WideUnit(nn.Module):
    def __init__(self, in_channels, out_channels, stride):
        super().__init__()
        self.norm = nn.BatchNorm2d(in_channels)
        self.body = nn.Sequential(
            *create_conv_norm_relu(in_channels, out_channels, 3, stride), create_conv(out_channels, out_channels)
        )
        self.skip = create_conv(in_channels, out_channels, 1, stride) if in_channels != out_channels else None

    def forward(self, x):
        activations = functional.relu(self.norm(x), inplace=True)
        return self.body(activations) + (self.skip(activations) if self.skip else x)


class BasicUnit(nn.Module):
    def __init__(self, in_channels, out_channels, stride):
        super().__init__()
        self.body = nn.Sequential(
            *create_conv_norm_relu(in_channels, out_channels, 3, stride),
            *create_conv_norm_relu(out_channels, out_channels)[:2],
        )
        self.skip = (
            nn.Sequential(*create_conv_norm_relu(in_channels, out_channels, 1, stride)[:2])
            if in_channels != out_channels
            else nn.Identity()
        )

    def forward(self, x):
        return functional.relu(self.body(x) + self.skip(x), inplace=True)


def create_residual_groups(create_unit, in_channels, width, unit_count):
    """Returns three groups of `unit_count` units, with 1, 2 and 4 times `width` channels."""
    layers = []
    for group_index in range(3):
        for unit_index in range(unit_count):
            layers.append(create_unit(in_channels, width * 2**group_index, 2 if group_index and not unit_index else 1))
            in_channels = width * 2**group_index
    return layers


def create_wide_resnet(depth, width, num_classes):
    """Returns a wide ResNet. `depth` is 6n + 4, and `width` is the widening factor."""
    layers = [
        create_conv(3, 16),
        *create_residual_groups(WideUnit, 16, 16 * width, (depth - 4) // 6),
        *create_conv_norm_relu(1, 64 * width)[1:],
    ]
    return Classifier(layers, 64 * width, num_classes)


def create_resnet(depth, num_classes, width=16, channels=3):
    """Returns a CIFAR ResNet. `depth` is 6n + 2, and `width` is the channel count of the first group."""
    return Classifier(
        [*create_conv_norm_relu(channels, width), *create_residual_groups(BasicUnit, width, width, (depth - 2) // 6)],
        4 * width,
        num_classes,
    )


def create_mobilenet(multiplier, num_classes):
    """Returns a MobileNetV1 whose channel counts are scaled by `multiplier`."""
    in_channels = int(32 * multiplier)
    layers = create_conv_norm_relu(3, in_channels, stride=2)
    for index, width in enumerate((64, 128, 128, 256, 256, *[512] * 6, 1024, 1024)):
        stride, out_channels = 2 if index in (1, 3, 5, 11) else 1, int(width * multiplier)
        layers += create_conv_norm_relu(in_channels, in_channels, 3, stride, in_channels) + create_conv_norm_relu(
            in_channels, out_channels, 1
        )
        in_channels = out_channels
    return Classifier(layers, in_channels, num_classes)


def create_conv4(num_classes):
    """Returns a network of four 64-channel convolutions for greyscale images, with `num_classes` outputs."""
    return Classifier(
        [
            layer
            for in_channels in (1, 64, 64, 64)
            for layer in (*create_conv_norm_relu(in_channels, 64), nn.MaxPool2d(2))
        ],
        64,
        num_classes,
    )


def create_small_net(width, num_classes, channels=1):
    """Returns kd_jax's `small_W` architecture with W = `width`, for images with `channels` channels."""
    layers = create_conv_norm_relu(channels, width)
    for in_channels in (width, 2 * width):
        layers += create_conv_norm_relu(in_channels, 2 * in_channels, stride=2) + create_conv_norm_relu(
            2 * in_channels, 2 * in_channels
        )
    return Classifier(layers, 4 * width, num_classes)


def load_small_net(model_directory):
    """Loads a saved `small_W` classifier with its input normalization, with BatchNorm folded and channels last."""
    metadata = json.loads((model_directory / "model.json").read_text())
    weights = safetensors.torch.load_file(model_directory / "model.safetensors")
    preprocessing = metadata["preprocessing"]
    model = create_small_net(
        metadata["architecture"]["width"], len(metadata["classes"]), preprocessing["geometry"]["channels"]
    ).eval()
    layers = []
    for index, (block_index, layer_index) in enumerate(((0, 0), (1, 0), (1, 1), (2, 0), (2, 1))):
        convolution, norm, relu = model.body[3 * index : 3 * index + 3]
        convolution.weight.data = (
            weights[f"params/block{block_index}/Conv_{layer_index}/kernel"].permute(3, 2, 0, 1).contiguous()
        )
        flax_paths = {
            "weight": "params/{}/scale",
            "bias": "params/{}/bias",
            "running_mean": "batch_stats/{}/mean",
            "running_var": "batch_stats/{}/var",
        }
        for torch_name, flax_path in flax_paths.items():
            getattr(norm, torch_name).data = weights[flax_path.format(f"block{block_index}/BatchNorm_{layer_index}")]
        layers += [nn.utils.fuse_conv_bn_eval(convolution, norm), relu]
    model.body = nn.Sequential(*layers)
    model.head.weight.data, model.head.bias.data = weights["params/head/kernel"].T, weights["params/head/bias"]
    model = model.requires_grad_(False).to(DEVICE, memory_format=torch.channels_last)
    mean, std = (
        torch.tensor(preprocessing[statistic_name], device=DEVICE)[:, None, None] for statistic_name in ("mean", "std")
    )
    return lambda images: model((images - mean) / std)


def augment_images(padded_images):
    """Returns a random 32x32 crop of each [40, 40, 3] image in `padded_images`, randomly flipped."""
    batch_size, offsets = len(padded_images), torch.arange(32, device=DEVICE)
    row_offsets, column_indices = torch.randint(9, (2, batch_size, 1), device=DEVICE)
    column_indices = column_indices + torch.where(torch.rand(batch_size, 1, device=DEVICE) < 0.5, offsets, 31 - offsets)
    return padded_images[
        torch.arange(batch_size, device=DEVICE)[:, None, None],
        (row_offsets + offsets)[:, :, None],
        column_indices[:, None],
    ]
