"""Layers for use inside a block. Each computes in the dtype of its input."""

import math
from collections.abc import Callable

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array

from kd_jax.errors import UserError
from kd_jax.models.convolution import convolve, convolve_depthwise
from kd_jax.parallel import should_use_cpu_kernels

# The variable collection that replaces the parameters and statistics of each folded `BatchNorm`.
FOLDED_COLLECTION = "folded_batch_norm"
BATCH_NORM_EPSILON = 1e-5


def _apply_gelu(x: Array) -> Array:
    """Applies the exact GELU through `erf`, which on a CPU takes less than half as long as the `erfc` of `nn.gelu`."""
    x_float32 = x.astype(jnp.float32)
    return (x_float32 * (0.5 + 0.5 * jax.lax.erf(x_float32 * math.sqrt(0.5)))).astype(x.dtype)


# The keys are stored in model.json.
ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "gelu": _apply_gelu,
    "hard_sigmoid": nn.hard_sigmoid,
    "hard_swish": nn.hard_swish,
    "quick_gelu": lambda x: x * nn.sigmoid(1.702 * x),
    "relu": nn.relu,
    "relu6": nn.relu6,
    "sigmoid": nn.sigmoid,
    "silu": nn.silu,
}


def add_cpu_fusion_barrier(x: Array) -> Array:
    """Returns `x`, which on a CPU is stored before it is read.

    XLA would otherwise fuse the layers that produce `x` into a reduction over it, with slower kernels.
    """
    return jax.lax.optimization_barrier(x) if should_use_cpu_kernels() else x


class Conv(nn.Module):
    """A convolution that is padded by `size // 2` on every side.

    Attributes:
        features: The number of output channels, or None for a depthwise convolution.
        size: The kernel height and width.
        stride: The stride along both spatial axes.
        use_bias: Whether to add a bias.
        groups: The number of channel groups, if `features` is not None.
    """

    features: int | None
    size: int = 3
    stride: int = 1
    use_bias: bool = False
    groups: int = 1

    @nn.compact
    def __call__(self, x: Array) -> Array:
        channels = (1, x.shape[-1]) if self.features is None else (x.shape[-1] // self.groups, self.features)
        kernel = self.param("kernel", nn.initializers.he_uniform(), (self.size, self.size, *channels)).astype(x.dtype)
        y = (convolve_depthwise if self.features is None else convolve)(x, kernel, self.stride)
        return y + self.param("bias", nn.initializers.zeros, channels[1:]).astype(y.dtype) if self.use_bias else y


class PatchConv(nn.Module):
    """A convolution of non-overlapping patches. Rows and columns beyond the last whole patch are ignored.

    Attributes:
        features: The number of output channels.
        size: The kernel height and width, and the stride.
        use_bias: Whether to add a bias.
    """

    features: int
    size: int
    use_bias: bool = True

    @nn.compact
    def __call__(self, x: Array) -> Array:
        (batch_size, height, width, channels), patch_size = x.shape, self.size
        row_count, column_count = height // patch_size, width // patch_size
        if not (row_count and column_count):
            raise UserError(
                f"The input size is too small for this network: its layer {'/'.join(self.path)} requires at least "
                f"{patch_size}x{patch_size} positions, got {height}x{width}."
            )
        kernel = self.param("kernel", nn.initializers.lecun_normal(), (patch_size, patch_size, channels, self.features))
        patches = x[:, : row_count * patch_size, : column_count * patch_size].reshape(
            batch_size, row_count, patch_size, column_count, patch_size * channels
        )
        y = patches.swapaxes(2, 3).reshape(-1, patch_size * patch_size * channels) @ kernel.reshape(
            -1, self.features
        ).astype(x.dtype)
        y = y.reshape(batch_size, row_count, column_count, self.features)
        return y + self.param("bias", nn.initializers.zeros, (self.features,)).astype(y.dtype) if self.use_bias else y


class LayerNorm(nn.Module):
    """Normalizes the last axis in float32, and returns the dtype of its input."""

    epsilon: float

    @nn.compact
    def __call__(self, x: Array) -> Array:
        x = add_cpu_fusion_barrier(x)
        centred_inputs = x.astype(jnp.float32) - x.mean(-1, keepdims=True, dtype=jnp.float32)
        normalized_inputs = centred_inputs * jax.lax.rsqrt(
            jnp.square(centred_inputs).mean(-1, keepdims=True) + self.epsilon
        )
        scale = self.param("scale", nn.initializers.ones, x.shape[-1:])
        return (normalized_inputs * scale + self.param("bias", nn.initializers.zeros, x.shape[-1:])).astype(x.dtype)


class BatchNorm(nn.BatchNorm):
    """Flax's BatchNorm, computed as x·a + b, whose gradient takes fewer passes over x.

    Attributes:
        fold_into: The path, from the parent module, of the linear layer that produces this layer's input, provided
            that nothing else reads that input. `zoo.fold_batch_norm` moves the scale into that layer's kernel.
    """

    fold_into: str | None = None

    @nn.compact
    def __call__(self, x: Array) -> Array:  # type: ignore[override]
        if self.has_variable(FOLDED_COLLECTION, "offset"):
            return self._apply_folded(x)
        shape, axes, x_float32 = x.shape[-1:], range(x.ndim - 1), x.astype(jnp.float32)
        running_mean = self.variable("batch_stats", "mean", jnp.zeros, shape)
        running_variance = self.variable("batch_stats", "var", jnp.ones, shape)
        mean, variance = running_mean.value, running_variance.value
        if not self.use_running_average:
            mean = x_float32.mean(axes)
            variance = jnp.maximum(jnp.square(x_float32).mean(axes) - mean**2, 0)
            if not self.is_initializing():
                for running_average, batch_statistic in ((running_mean, mean), (running_variance, variance)):
                    running_average.value = (
                        self.momentum * running_average.value + (1 - self.momentum) * batch_statistic
                    )
        factor = self.param("scale", self.scale_init, shape) * jax.lax.rsqrt(variance + self.epsilon)
        return (x_float32 * factor + (self.param("bias", self.bias_init, shape) - mean * factor)).astype(x.dtype)

    @nn.nowrap
    def _apply_folded(self, x: Array) -> Array:
        if not self.use_running_average:
            raise UserError(
                "A model from fold_batch_norm has no BatchNorm statistics, so it cannot run with train=True."
            )
        offset: Array = self.get_variable(FOLDED_COLLECTION, "offset")
        if self.fold_into:
            # In the activation dtype, XLA can fuse the addition into the convolution as its bias.
            return x + offset.astype(x.dtype)
        return (x.astype(jnp.float32) * self.get_variable(FOLDED_COLLECTION, "scale") + offset).astype(x.dtype)


def batch_norm(
    x: Array, train: bool, name: str | None = None, fold_into: str | None = None, epsilon: float = BATCH_NORM_EPSILON
) -> Array:
    """Applies a new `BatchNorm` over the last axis of `x`.

    Args:
        x: [..., C] inputs.
        train: Whether to use batch statistics and update the running statistics.
        name: The layer name, or None for Flax's automatic name.
        fold_into: See `BatchNorm.fold_into`.
        epsilon: The constant that is added to the variance.

    Returns:
        An array with the shape and dtype of `x`.
    """
    # 0.9 is PyTorch's momentum. With Flax's 0.99, short runs end with stale statistics.
    layer = BatchNorm(not train, momentum=0.9, epsilon=epsilon, fold_into=fold_into, name=name)
    return layer(x)


def conv_norm(
    x: Array,
    train: bool,
    features: int | None,
    size: int = 3,
    stride: int = 1,
    *,
    name: str | None = None,
    groups: int = 1,
    use_bias: bool = False,
) -> Array:
    """Applies a new `Conv` and a new `BatchNorm`.

    Args:
        x: [B, H, W, C] inputs.
        train: Whether to use batch statistics and update the running statistics.
        features: The number of output channels, or None for a depthwise convolution.
        size: The kernel height and width.
        stride: The stride along both spatial axes.
        name: The convolution's name, to which the BatchNorm's name adds "_norm". None gives Flax's automatic names.
        groups: The number of channel groups.
        use_bias: Whether the convolution has a bias.

    Returns:
        [B, ⌈H / stride⌉, ⌈W / stride⌉, features or C] outputs.
    """
    conv = Conv(features, size, stride, use_bias, groups, name=name)
    return batch_norm(conv(x), train, name and f"{name}_norm", conv.name)


def conv_norm_relu(x: Array, train: bool, features: int | None, size: int = 3, stride: int = 1) -> Array:
    """Applies `conv_norm` and a ReLU.

    Args:
        x: [B, H, W, C] inputs.
        train: Whether to use batch statistics and update the running statistics.
        features: The number of output channels, or None for a depthwise convolution.
        size: The kernel height and width.
        stride: The stride along both spatial axes.

    Returns:
        [B, ⌈H / stride⌉, ⌈W / stride⌉, features or C] outputs.
    """
    return nn.relu(conv_norm(x, train, features, size, stride))


def apply_channel_gate(
    x: Array, layer_name: str, hidden_width: int, hidden_activation: str, gate_activation: str
) -> Array:
    """Applies squeeze-and-excitation: scales each channel by a function of the means of all channels.

    Args:
        x: [B, H, W, C] inputs.
        layer_name: The prefix of the two layers' names.
        hidden_width: The width between the two layers.
        hidden_activation: The key of `ACTIVATIONS` after the first layer.
        gate_activation: The key of `ACTIVATIONS` after the second layer.

    Returns:
        An array with the shape and dtype of `x`.
    """
    means = x.mean((1, 2), keepdims=True, dtype=jnp.float32).astype(x.dtype)
    hidden_features = ACTIVATIONS[hidden_activation](
        Conv(hidden_width, 1, use_bias=True, name=f"{layer_name}_squeeze")(means)
    )
    return x * ACTIVATIONS[gate_activation](
        Conv(x.shape[-1], 1, use_bias=True, name=f"{layer_name}_excite")(hidden_features)
    )


class _PreActivationRecorder(nn.Module):
    @nn.compact
    def __call__(self, x: Array, block_index: int) -> None:
        self.sow("intermediates", format_pre_activation_name(block_index), x)


def format_pre_activation_name(block_index: int) -> str:
    """Returns the name under which `record_pre_activation` stores an array in the "intermediates" collection."""
    return f"pre_activation{block_index}"


def record_pre_activation(x: Array, block_index: int) -> Array:
    """Records `x` as the output of block `block_index` before its last activation, and returns `x`."""
    _PreActivationRecorder()(x, block_index)
    return x


def _extract_pooling_windows(x: Array) -> Array:
    """Returns [B, H/2, 2, W/2, 2, C]. An odd last row or column is dropped, but an axis of length 1 is kept."""
    batch_size, height, width, channels = x.shape
    window_height, window_width = min(height, 2), min(width, 2)
    x = x[:, : height // window_height * window_height, : width // window_width * window_width]
    return x.reshape(batch_size, height // window_height, window_height, width // window_width, window_width, channels)


@jax.custom_jvp
def _compute_maximum(left: Array, right: Array) -> Array:
    return jnp.maximum(left, right)


@_compute_maximum.defjvp
def _compute_maximum_jvp(primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple[Array, Array]:
    # This JVP rule needs one comparison. That of `jnp.maximum` needs several, to split the gradient between ties.
    return _compute_maximum(*primals), jnp.where(primals[0] >= primals[1], *tangents)


def max_pool(x: Array) -> Array:
    """Applies 2x2 max pooling to [B, H, W, C], by slices: the gradient of `reduce_window` is slow on a CPU."""
    windows = _extract_pooling_windows(x)
    row_maxima = _compute_maximum(windows[:, :, 0], windows[:, :, -1])
    return _compute_maximum(row_maxima[:, :, :, 0], row_maxima[:, :, :, -1])


def _pad_by_one_pixel(x: Array) -> Array:
    # jax2onnx converts pooling only with "VALID" or "SAME" padding, and only with keyword arguments.
    return jnp.pad(x, ((0, 0), (1, 1), (1, 1), (0, 0)))


def overlapping_max_pool(x: Array) -> Array:
    """Applies 3x3 max pooling with stride 2 and padding 1 to non-negative [B, H, W, C] inputs."""
    return nn.max_pool(_pad_by_one_pixel(x), window_shape=(3, 3), strides=(2, 2))


def overlapping_average_pool(x: Array) -> Array:
    """Applies 3x3 average pooling with stride 2 to [B, H, W, C], including one pixel of zero padding."""
    return nn.avg_pool(_pad_by_one_pixel(x), window_shape=(3, 3), strides=(2, 2))


def average_pool(x: Array) -> Array:
    """Applies 2x2 average pooling to [B, H, W, C]."""
    return _extract_pooling_windows(x).mean((2, 4))


def adaptive_average_pool(x: Array, output_size: tuple[int, int]) -> Array:
    """Averages [B, H, W, C] down to at most `output_size` (height, width), in PyTorch's adaptive windows."""
    for axis, output_length in enumerate(output_size, 1):
        if (length := x.shape[axis]) > output_length:
            bounds = [
                (index * length // output_length, math.ceil((index + 1) * length / output_length))
                for index in range(output_length)
            ]
            x = jnp.stack([jax.lax.slice_in_dim(x, start, stop, axis=axis).mean(axis) for start, stop in bounds], axis)
    return x
