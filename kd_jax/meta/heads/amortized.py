"""Methods that map the support set to a predictor in one forward pass."""

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array

from kd_jax.meta.head import Head, compute_prototypes


def _apply_mlp(x: Array, widths: tuple[int, ...], name_prefix: str) -> Array:
    for index, width in enumerate(widths):
        x = nn.Dense(width, name=f"{name_prefix}{index}")(nn.elu(x) if index else x)
    return x


class Cnp(Head):
    """Conditional neural process: a decoder conditioned on the mean of the encoded support. Garnelo et al., 2018.

    In classification the encodings are averaged per class, as in the paper's Omniglot model.

    Attributes:
        width: The hidden size of the encoder and the decoder.
    """

    can_regress = True
    width: int = 64

    @nn.compact
    def adapt(self, support: Array, targets: Array) -> Array:
        if self.regression:
            labelled_examples = jnp.concatenate([support, targets], -1)
            return _apply_mlp(labelled_examples, (self.width,) * 3, "encoder").mean(0, keepdims=True)
        return compute_prototypes(support + _apply_mlp(support, (self.width, support.shape[-1]), "encoder"), targets)

    @nn.compact
    def predict(self, context: Array, queries: Array) -> Array:
        x = nn.Dense(self.width, name="of_query")(queries)[:, None] + nn.Dense(self.width, name="of_context")(context)
        if not self.regression:
            x += nn.Dense(self.width, name="of_gap")(jnp.abs(queries[:, None] - context))
        return _apply_mlp(nn.elu(x), (self.width, self.width, 1), "decoder")[..., 0]


class Versa(Head):
    """VERSA: each class mean gives a Gaussian over that class's weights and bias. Gordon et al., 2019.

    Attributes:
        samples: The number of sampled classifiers whose probabilities are averaged.
    """

    reports_calibration = True
    samples: int = 10

    @nn.compact
    def adapt(self, support: Array, targets: Array) -> Array:
        """Returns [samples, ways, E + 1] classifier weights. The last column is the bias."""
        prototypes, width = compute_prototypes(support, targets), support.shape[-1]
        mean = _apply_mlp(prototypes, (width, width, width + 1), "mean") + jnp.pad(prototypes, ((0, 0), (0, 1)))
        std = jnp.exp(_apply_mlp(prototypes, (width, width + 1), "log_deviation") / 4 - 3)
        return mean + std * jax.random.normal(self.make_rng("sample"), (self.samples, *mean.shape))

    def predict(self, context: Array, queries: Array) -> Array:
        logits = queries @ context[..., :-1].swapaxes(1, 2) / queries.shape[-1] ** 0.5 + context[:, None, :, -1]
        return nn.logsumexp(nn.log_softmax(logits), 0, b=1 / self.samples)
