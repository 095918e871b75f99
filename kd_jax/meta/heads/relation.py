"""Methods that learn how to compare feature maps."""

import flax.linen as nn
import jax.numpy as jnp
from jax import Array

from kd_jax.losses import unit
from kd_jax.meta.head import Head, compute_prototypes
from kd_jax.models.layers import max_pool


class Relation(Head):
    """Relation network: a CNN scores each pair of a query and a class-mean feature map. Sung et al., 2018.

    The loss is the squared error of the sigmoid scores.

    Attributes:
        width: The number of channels of the CNN.
    """

    input_kind = "map"
    width: int = 32

    def adapt(self, support: Array, targets: Array) -> Array:
        return compute_prototypes(support, targets)

    @nn.compact
    def _encode_pairs(self, prototypes: Array, queries: Array) -> Array:
        """Returns [Q, ways, H, W, width]: the convolution of each concatenated pair, as a sum of two convolutions."""
        query_terms = nn.Conv(self.width, (3, 3), name="of_query")(queries)
        return query_terms[:, None] + nn.Conv(self.width, (3, 3), name="of_class")(prototypes)

    @nn.compact
    def predict(self, context: Array, queries: Array) -> Array:
        def apply_norm_and_pooling(x: Array, layer_name: str) -> Array:
            # The paper's BatchNorm would make each query's prediction depend on the other queries.
            return max_pool(nn.relu(nn.GroupNorm(1, name=layer_name)(x)))

        x = self._encode_pairs(context, queries)
        x = apply_norm_and_pooling(x.reshape(-1, *x.shape[2:]), "norm1")
        x = apply_norm_and_pooling(nn.Conv(self.width, (3, 3), name="conv")(x), "norm2")
        x = x.reshape(len(queries), len(context), -1)
        return nn.Dense(1, name="score")(nn.leaky_relu(nn.Dense(8, name="hidden")(x)))[..., 0]

    def compute_prediction_loss(self, predictions: Array, targets: Array) -> Array:
        return jnp.sum((nn.sigmoid(predictions) - targets) ** 2, -1).mean()


class Parn(Relation):
    """PARN: a relation network with cross- and self-correlation attention on the feature maps. Wu et al., 2019.

    It is meant for a deformable backbone, whose "offsets" layers get no gradient at the start of training.
    """

    delayed_parameter_names = ("offsets",)

    @nn.compact
    def _encode_pairs(self, prototypes: Array, queries: Array) -> Array:
        projection, spatial_shape = nn.Dense(self.width // 2, name="embed"), queries.shape[1:3]
        class_tokens, query_tokens = (
            unit(projection(feature_maps)).reshape(len(feature_maps), -1, self.width // 2)
            for feature_maps in (prototypes, queries)
        )
        class_tokens, query_tokens = jnp.broadcast_arrays(class_tokens[None], query_tokens[:, None])

        def apply_attention(tokens: Array, keys: Array) -> Array:
            # Without a softmax, (tokens · keysᵀ) · keys can be reassociated to avoid the [HW, HW] matrix.
            return tokens @ (keys.swapaxes(-1, -2) @ keys) / keys.shape[-2] ** 0.5

        correlations = jnp.concatenate(
            [
                apply_attention(class_tokens, query_tokens),
                apply_attention(query_tokens, class_tokens),
                apply_attention(class_tokens, class_tokens),
                apply_attention(query_tokens, query_tokens),
            ],
            -1,
        )
        x = nn.Dense(self.width, name="mix")(correlations).reshape(*correlations.shape[:2], *spatial_shape, -1)
        return x + super()._encode_pairs(prototypes, queries)
