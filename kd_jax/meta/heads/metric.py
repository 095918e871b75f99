"""Methods that compare embeddings."""

from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
from jax import Array

from kd_jax.losses import compute_squared_distances, unit
from kd_jax.meta.head import Head, compute_prototypes
from kd_jax.meta.ridge import solve_ridge


class ProtoNet(Head):
    """Prototypical network: logits are negative squared distances to the class means. Snell et al., 2017.

    The distances have a learned scale.
    """

    def setup(self) -> None:
        self.log_scale = self.param("log_scale", nn.initializers.zeros, ())

    def adapt(self, support: Array, targets: Array) -> Array:
        return compute_prototypes(support, targets)

    def predict(self, context: Array, queries: Array) -> Array:
        return -jnp.exp(self.log_scale) * compute_squared_distances(queries, context) * 16 / queries.shape[-1]


class RidgeClassifier(Head):
    """Ridge regression from L2-normalized embeddings to one-hot labels. It has no parameters.

    Every class has the same total weight. Meta-training a backbone through it is R2-D2: Bertinetto et al., 2019.

    Attributes:
        penalty: The weight of the L2 penalty, relative to the summed squared error.
        scale: Converts the regression outputs to logits.
    """

    penalty: float = 1.0
    scale: float = 25.0

    def adapt(self, support: Array, targets: Array) -> Array:
        """Returns the [E, ways] regression weights."""
        class_counts = targets.sum(0)
        return solve_ridge(unit(support), targets, class_counts.mean() / (targets @ class_counts), self.penalty)

    def predict(self, context: Array, queries: Array) -> Array:
        return self.scale * unit(queries) @ context


class Feat(ProtoNet):
    """FEAT: prototypes transformed by self-attention over the task's classes. Ye et al., 2020.

    Attributes:
        auxiliary_weight: The weight of the contrastive loss on the transformed examples.
    """

    auxiliary_weight: float = 0.1

    @nn.compact
    def _apply_self_attention(self, embeddings: Array, mask: Array | None = None) -> Array:
        attention = nn.MultiHeadAttention(1, out_kernel_init=nn.initializers.normal(0.01), name="attention")
        return nn.LayerNorm(name="norm")(embeddings + attention(embeddings, mask=mask))

    def adapt(self, support: Array, targets: Array) -> Array:
        return self._apply_self_attention(compute_prototypes(support, targets))

    def predict(self, context: Array, queries: Array) -> Array:
        return super().predict(context, jax.nn.standardize(queries))

    def loss(self, support: Array, targets: Array, queries: Array, query_targets: Array) -> Array:
        """Returns the query loss plus `auxiliary_weight` times the contrastive loss."""
        # The auxiliary loss applies attention within each class, and classifies the results by their class means.
        embeddings = jnp.concatenate([support, queries])
        labels = jnp.concatenate([targets, query_targets])
        attended_embeddings = self._apply_self_attention(embeddings, (labels @ labels.T > 0)[None])
        auxiliary_loss = self.compute_prediction_loss(
            super().predict(compute_prototypes(attended_embeddings, labels), attended_embeddings), labels
        )
        return super().loss(support, targets, queries, query_targets) + self.auxiliary_weight * auxiliary_loss


def _group_scores_by_class(scores: Array, targets: Array) -> Array:
    """Expands [Q, S] scores to [Q, ways, S], with the examples of other classes masked out."""
    return jnp.where(targets.T > 0, scores[:, None], -1e9)


class Siamese(Head):
    """Siamese network: a pair has the logit w · |h₁ - h₂| + b, and a class its maximum. Koch et al., 2015."""

    @nn.compact
    def _score_pairs(self, support: Array, queries: Array) -> Array:
        embedding_size = queries.shape[-1]
        weights = self.param("weights", nn.initializers.constant(-8 / embedding_size), (embedding_size,))
        return jnp.abs(queries[:, None] - support) @ weights + self.param("bias", nn.initializers.constant(3.0), ())

    def predict(self, context: Any, queries: Array) -> Array:
        support, targets = context
        return _group_scores_by_class(self._score_pairs(support, queries), targets).max(-1)

    def loss(self, support: Array, targets: Array, queries: Array, query_targets: Array) -> Array:
        """Returns the binary cross-entropy of all (query, support) pairs."""
        is_positive = query_targets @ targets.T
        # Positive and negative pairs have the same total weight.
        pair_weights = is_positive / is_positive.sum() + (1 - is_positive) / (1 - is_positive).sum().clip(1)
        pair_losses = optax.sigmoid_binary_cross_entropy(self._score_pairs(support, queries), is_positive)
        return jnp.sum(pair_weights * pair_losses) / 2


class Matching(Head):
    """Matching network: softmax attention over the support set by cosine similarity. Vinyals et al., 2016.

    Attributes:
        full_context: Whether a bidirectional LSTM re-embeds the support set, and an attention LSTM the queries.
        scale: Multiplies the cosine similarities.
        reading_steps: The number of steps of the attention LSTM.
        stacked_directions: Whether the backward LSTM reads the forward LSTM's residual output. In the paper, and by
            default, both read the support embeddings, and their outputs are summed.
    """

    full_context: bool = False
    scale: float = 16.0
    reading_steps: int = 3
    stacked_directions: bool = False

    @nn.compact
    def adapt(self, support: Array, targets: Array) -> Any:
        embeddings = support
        for direction in ("forward", "backward") * self.full_context:
            cell = nn.OptimizedLSTMCell(support.shape[-1], name=direction)
            rnn = nn.RNN(cell, reverse=direction == "backward", keep_order=True, name=f"{direction}_pass")
            embeddings = embeddings + jnp.asarray(rnn(embeddings if self.stacked_directions else support))
        return embeddings, targets

    @nn.compact
    def predict(self, context: Any, queries: Array) -> Array:
        (support, targets), embeddings = context, queries
        if self.full_context:
            cell = nn.OptimizedLSTMCell(queries.shape[-1], name="reader")
            cell_state = jnp.zeros_like(queries)
            for _ in range(self.reading_steps):
                readout = nn.softmax(self.scale * unit(embeddings) @ unit(support).T) @ support
                (cell_state, _), hidden_state = cell((cell_state, embeddings), jnp.concatenate([queries, readout], -1))
                embeddings = queries + hidden_state
        return nn.logsumexp(_group_scores_by_class(self.scale * unit(embeddings) @ unit(support).T, targets), -1)
