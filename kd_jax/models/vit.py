"""The vision transformer, with the options of ViT, DeiT III, CLIP and DINOv2. Dosovitskiy et al., 2021."""

import functools
import math
from typing import ClassVar

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from kd_jax.models.base import Network, Outputs, apply_head
from kd_jax.models.layers import ACTIVATIONS, LayerNorm, PatchConv
from kd_jax.models.precision import match_matmul_precision

_DEFAULT_HEAD_WIDTH = 64
_BLOCK_COUNT = 3


def _compute_bicubic_weights(input_size: int, output_size: int, antialias: bool) -> np.ndarray:
    """Returns the [output_size, input_size] matrix of PyTorch's bicubic `interpolate`.

    With `antialias`, the kernel has a = -0.5, widens when downsampling, and is renormalized at the edges. Otherwise
    it has a = -0.75, and the edge values are repeated.
    """
    ratio = input_size / output_size
    centres = (np.arange(output_size) + 0.5) * ratio - 0.5
    taps = np.arange(input_size) if antialias else np.arange(-2, input_size + 2)
    coefficient = -0.5 if antialias else -0.75
    distance = np.abs(taps - centres[:, None]) / (max(ratio, 1) if antialias else 1)
    weights = np.where(
        distance <= 1,
        ((coefficient + 2) * distance - (coefficient + 3)) * distance**2 + 1,
        coefficient * (((distance - 5) * distance + 8) * distance - 4) * (distance < 2),
    )
    weights = weights @ np.eye(input_size)[taps.clip(0, input_size - 1)]
    return (weights / weights.sum(1, keepdims=True)).astype(np.float32)


class _TransformerLayer(nn.Module):
    head_count: int
    mlp_width: int
    activation: str
    epsilon: float
    layer_scale: bool
    qkv_bias: bool

    @nn.compact
    def __call__(self, x: Array, context: Array) -> Array:
        """Returns the [B, Q, width] outputs for `x`, which is the first Q of the [B, T, width] tokens `context`."""
        width = x.shape[-1]
        dense = functools.partial(nn.Dense, dtype=x.dtype)

        def apply_layer_scale(y: Array, parameter_name: str) -> Array:
            return (
                y * self.param(parameter_name, nn.initializers.ones, (width,)).astype(y.dtype)
                if self.layer_scale
                else y
            )

        y = LayerNorm(self.epsilon, name="norm1")(context)
        query, key, value = (
            dense(width, self.qkv_bias, name=layer_name)(tokens).reshape(*tokens.shape[:2], self.head_count, -1)
            for layer_name, tokens in (("query", y[:, : x.shape[1]]), ("key", y), ("value", y))
        )
        y = nn.dot_product_attention(query, key, value).reshape(x.shape)
        x = x + apply_layer_scale(dense(width, name="dense")(y), "layer_scale1")
        y = dense(self.mlp_width, name="fc1")(LayerNorm(self.epsilon, name="norm2")(x))
        return x + apply_layer_scale(dense(width, name="fc2")(ACTIVATIONS[self.activation](y)), "layer_scale2")


class VisionTransformer(Network):
    """A transformer over a class token and image patches. The defaults are those of DINOv2-small.

    Each third of the layers counts as a block, whose feature map is the patch tokens. The last feature map and the
    embedding follow the final LayerNorm. Rows and columns beyond the last whole patch are ignored.

    Attributes:
        width: The number of channels of a token.
        depth: The number of layers.
        patch: The height and width of a patch, in pixels.
        grid: The (rows, columns) of the stored position embeddings, which are resized to the input's patches.
        antialias: Whether that resizing is antialiased, as in timm.
        head_count: The number of attention heads. 0 means one per 64 channels.
        mlp_width: The hidden width of the MLPs. 0 means 4 * `width`.
        activation: The MLPs' key of `layers.ACTIVATIONS`.
        epsilon: The epsilon of every LayerNorm.
        layer_scale: Whether each residual branch has a per-channel factor.
        qkv_bias: Whether the queries, keys and values have biases.
        pre_norm: Whether a LayerNorm precedes the layers, and replaces the bias of the patch projection.
        register_count: The number of learned tokens after the class token.
        concatenate_mean: Whether the embedding has the mean patch token after the class token.
    """

    should_normalize_last_features: ClassVar[bool] = True
    width: int = 384
    depth: int = 12
    patch: int = 14
    grid: tuple[int, int] = (37, 37)
    antialias: bool = False
    head_count: int = 0
    mlp_width: int = 0
    activation: str = "gelu"
    epsilon: float = 1e-6
    layer_scale: bool = True
    qkv_bias: bool = True
    pre_norm: bool = False
    register_count: int = 0
    concatenate_mean: bool = False

    @nn.nowrap
    def _create_tokens(self, patches: Array) -> Array:
        """Converts [B, rows, columns, width] patches to [B, 1 + register_count + rows * columns, width]."""
        initializer, embedding_shape = nn.initializers.normal(0.02), (1, 1 + math.prod(self.grid), self.width)
        position_embeddings = self.param("position_embeddings", initializer, embedding_shape)[0]
        patch_positions = position_embeddings[1:].reshape(*self.grid, -1)
        if patches.shape[1:3] != self.grid:
            resize_weights = (
                _compute_bicubic_weights(*sizes, self.antialias) for sizes in zip(self.grid, patches.shape[1:3])
            )
            patch_positions = jnp.einsum("hwc,yh,xw->yxc", patch_positions, *resize_weights)
        prefix_tokens = self.param("cls_token", initializer, (1, 1, self.width)) + position_embeddings[0]
        if self.register_count:
            registers = self.param("register_tokens", initializer, (1, self.register_count, self.width))
            prefix_tokens = jnp.concatenate([prefix_tokens, registers], 1)
        batch_size = patches.shape[0]
        prefix_tokens = jnp.broadcast_to(prefix_tokens, (batch_size, *prefix_tokens.shape[1:]))
        patch_tokens = (patches + patch_positions).reshape(batch_size, -1, self.width)
        tokens = jnp.concatenate([prefix_tokens, patch_tokens], 1).astype(self.dtype)
        return LayerNorm(self.epsilon, name="input_norm")(tokens) if self.pre_norm else tokens

    @nn.compact
    def __call__(self, x: Array, train: bool = False) -> Outputs:  # type: ignore[override]
        create_layer = functools.partial(
            nn.remat(_TransformerLayer) if self.remat else _TransformerLayer,
            self.head_count or self.width // _DEFAULT_HEAD_WIDTH,
            self.mlp_width or 4 * self.width,
            *(self.activation, self.epsilon, self.layer_scale, self.qkv_bias),
        )
        patches = PatchConv(self.width, self.patch, not self.pre_norm, name="projection")(x.astype(self.dtype))
        tokens = self._create_tokens(patches)
        features: list[Array] = []
        block_ends = {math.ceil(self.depth * (index + 1) / _BLOCK_COUNT) for index in range(_BLOCK_COUNT)}
        for index in range(self.depth):
            layer, layer_inputs = create_layer(name=f"layer{index}"), tokens
            with match_matmul_precision(self.dtype):
                tokens = layer(layer_inputs, layer_inputs)
            if index + 1 in block_ends:
                tokens = jax.lax.stop_gradient(tokens) if len(features) < self.frozen_block_count else tokens
                features.append(tokens[:, 1 + self.register_count :].reshape(patches.shape))
        # The last layer computes the class token again, so that XLA omits its patch tokens if no feature map is read.
        with match_matmul_precision(self.dtype):
            class_token = layer(layer_inputs[:, :1], layer_inputs)[:, 0]
        if len(features) <= self.frozen_block_count:
            class_token = jax.lax.stop_gradient(class_token)
        norm = LayerNorm(self.epsilon, name="layernorm")
        embedding = norm(class_token.astype(jnp.float32))
        if self.should_normalize_last_features:
            features[-1] = norm(features[-1])
        if self.concatenate_mean:
            embedding = jnp.concatenate([embedding, self.pool(features[-1])], -1)
        return Outputs(apply_head(embedding, self.outputs), embedding, tuple(features))
