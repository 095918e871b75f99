"""Few-shot segmentation heads. Targets are [S, H, W] masks, and predictions are [Q, h, w, 2] logits."""

from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from kd_jax import losses
from kd_jax.meta.head import Head

type FeatureMaps = tuple[Array, ...]


class Segmenter(Head):
    """The base of segmentation heads. A small trained neck replaces the papers' fine-tuning of the backbone.

    Attributes:
        width: The number of channels of the neck.
    """

    input_kind = "maps"
    width: int = 64

    @nn.compact
    def build_feature_pyramid(self, feature_maps: FeatureMaps) -> list[Array]:
        """Returns [N, h, w, width] levels, coarsest first.

        Each is the sum of a projected feature map, a positional encoding and the upsampled previous level.
        """
        levels: list[Array] = []
        for index, x in enumerate(reversed(feature_maps)):
            x = nn.Dense(self.width, name=f"lateral{index}")(losses.unit(x.astype(jnp.float32)) * x.shape[-1] ** 0.5)
            x += nn.Dense(self.width, name=f"place{index}")(_create_positional_encoding(x.shape[1:3]))
            levels.append(x + losses.resize_feature_maps(levels[-1], x.shape[1:3]) if levels else x)
        return levels

    def compute_prediction_loss(self, predictions: Array, targets: Array) -> Array:
        # Objects are small, so cross-entropy without the IoU term favours predicting background everywhere.
        return losses.mask_cross_entropy(predictions, targets) + losses.soft_iou_loss(predictions, targets)


def _create_positional_encoding(grid_shape: tuple[int, ...]) -> Array:
    """Returns [h, w, 12] sines and cosines of the pixel coordinates, for `grid_shape` = (h, w)."""
    coordinates = jnp.stack(jnp.meshgrid(*(jnp.linspace(-1, 1, length) for length in grid_shape), indexing="ij"), -1)
    return jnp.concatenate(
        [function(frequency * coordinates) for function in (jnp.sin, jnp.cos) for frequency in (2, 4, 8)], -1
    )


def _pool_foreground_per_shot(feature_maps: Array, masks: Array) -> Array:
    """Returns [S, C]: the mean foreground feature of each support image."""
    return jax.vmap(losses.masked_average)(feature_maps[:, None], masks[:, None] == 1)


def _expand_hashed_weights(x: Array, weight_count: int) -> Array:
    """Expands [..., M] `x` to [..., weight_count] weights, by fixed pseudo-random indices and signs."""
    # Saved models depend on the random sequence, which NumPy keeps stable only for `RandomState`.
    rng = np.random.RandomState(0)
    return x[..., rng.randint(x.shape[-1], size=weight_count)] * rng.choice(np.float32([-1, 1]), weight_count)


class Oslsm(Segmenter):
    """OSLSM: each support image predicts a pixel classifier, and the masks' union is taken. Shaban et al., 2017.

    The support mask is applied to the features instead of the image, so that the features can be cached.

    Attributes:
        weight_hashing: Whether the support predicts `width` values that a fixed hash expands to the weights of
            four times as many pixel features, as in the paper. Otherwise it predicts every weight.
    """

    weight_hashing: bool = True

    @nn.compact
    def adapt(self, support: FeatureMaps, targets: Array) -> Array:
        """Returns [S, pixel features + 1] classifier weights. The last column is the bias."""
        prototypes = _pool_foreground_per_shot(self.build_feature_pyramid(support)[-1], targets)
        weights = nn.Dense(self.width + 1, name="weights")(nn.gelu(nn.Dense(2 * self.width, name="hidden")(prototypes)))
        return _expand_hashed_weights(weights, 4 * self.width + 1) if self.weight_hashing else weights

    @nn.compact
    def predict(self, context: Array, queries: FeatureMaps) -> Array:
        x = self.build_feature_pyramid(queries)[-1]
        if self.weight_hashing:
            x = nn.relu(nn.Dense(4 * self.width, name="pixel_features")(x))
        foreground_logits = (x @ context[:, :-1].T / x.shape[-1] ** 0.5 + context[:, -1]).max(-1)
        return jnp.stack([jnp.zeros_like(foreground_logits), foreground_logits], -1)


class SgOne(Segmenter):
    """SG-One: cosine similarity to the foreground prototype gates a segmentation branch. Zhang et al., 2018."""

    def adapt(self, support: FeatureMaps, targets: Array) -> Array:
        return losses.masked_average(self.build_feature_pyramid(support)[-1], targets == 1)

    @nn.compact
    def predict(self, context: Array, queries: FeatureMaps) -> Array:
        x = self.build_feature_pyramid(queries)[-1]
        guidance = losses.compute_cosine_logits(x, context[None], scale=1.0)
        gated_features = nn.softplus(nn.Dense(self.width // 4, name="branch")(x)) * guidance
        return nn.Conv(2, (3, 3), name="head")(nn.gelu(nn.Conv(self.width // 4, (3, 3), name="conv")(gated_features)))


class Amp(Segmenter):
    """AMP: masked averages are imprinted as classifier weights at three resolutions. Siam et al., 2019.

    Attributes:
        rate: The weight of the support's background prototype against the learned background weights. The
            foreground class is new, so its weights are the prototype alone.
    """

    rate: float = 0.26

    @nn.compact
    def adapt(self, support: FeatureMaps, targets: Array) -> list[Array]:
        """Returns [2, width] background and foreground weights for each level."""
        levels, rates = self.build_feature_pyramid(support), jnp.array([[self.rate], [1.0]])
        background_weights = self.param("background", nn.initializers.normal(1.0), (len(levels), self.width))
        return [
            losses.imprint(weights, losses.compute_mask_prototypes(level, targets), rate=rates)
            for weights, level in zip(background_weights, levels)
        ]

    def predict(self, context: list[Array], queries: FeatureMaps) -> Array:
        level_logits = list(map(losses.compute_cosine_logits, self.build_feature_pyramid(queries), context))
        return jnp.stack(
            [losses.resize_feature_maps(logits, level_logits[-1].shape[1:3]) for logits in level_logits]
        ).mean(0)


class Amcg(Segmenter):
    """A-MCG: residual attention guides the query at each level, and a ConvLSTM fuses the shots. Hu et al., 2019."""

    def adapt(self, support: FeatureMaps, targets: Array) -> Array:
        """Returns [S, levels, width] foreground prototypes."""
        return jnp.stack(
            [_pool_foreground_per_shot(level, targets) for level in self.build_feature_pyramid(support)], 1
        )

    @nn.compact
    def predict(self, context: Array, queries: FeatureMaps) -> Array:
        levels, fusion_width = self.build_feature_pyramid(queries), self.width // 8
        projections = [nn.Dense(fusion_width, name=f"squeeze{index}") for index in range(len(levels))]
        cell = nn.ConvLSTMCell(fusion_width, (3, 3), name="fusion")
        state_shape = (*levels[-1].shape[:3], fusion_width)
        carry, shot_outputs = (jnp.zeros(state_shape),) * 2, []
        for shot_prototypes in context:
            guided_features = jnp.zeros(state_shape)
            for level, prototype, projection in zip(levels, shot_prototypes, projections):
                attention = losses.compute_cosine_logits(level, prototype[None], scale=4.0)
                correlation = projection(0.1 * level + losses.unit(level) * losses.unit(prototype) * 4)
                guided_features += losses.resize_feature_maps(
                    correlation * (1 + nn.sigmoid(attention)) + attention, state_shape[1:3]
                )
            carry, hidden_state = cell(carry, guided_features / len(levels))
            shot_outputs.append(hidden_state + guided_features / len(levels))
        return nn.Conv(2, (3, 3), name="head")(jnp.stack(shot_outputs).mean(0))


class Panet(Segmenter):
    """PANet: cosine similarities to a background and a foreground prototype. Wang et al., 2019.

    Attributes:
        alignment_weight: The weight of the prototype alignment loss.
    """

    alignment_weight: float = 1.0

    def adapt(self, support: FeatureMaps, targets: Array) -> Array:
        return losses.compute_mask_prototypes(self.build_feature_pyramid(support)[-1], targets)

    def predict(self, context: Any, queries: FeatureMaps) -> Array:
        return losses.compute_cosine_logits(self.build_feature_pyramid(queries)[-1], context)

    def loss(self, support: FeatureMaps, targets: Array, queries: FeatureMaps, query_targets: Array) -> Array:
        """Returns the query loss plus `alignment_weight` times the prototype alignment loss."""
        logits = self(support, targets, queries)
        support_features, query_features = (
            self.build_feature_pyramid(feature_maps)[-1] for feature_maps in (support, queries)
        )
        alignment_loss = losses.alignment_loss(support_features, targets, query_features, logits)
        return self.compute_prediction_loss(logits, query_targets) + self.alignment_weight * alignment_loss
