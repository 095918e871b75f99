"""Methods that adapt a network to each task with its gradients."""

from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array
from jax.flatten_util import ravel_pytree

from kd_jax import models, zoo
from kd_jax.errors import UserError
from kd_jax.meta import inner_loop
from kd_jax.meta.head import Head
from kd_jax.models.cpu_kernels import convolve_patches

type Weights = dict[str, Array]
type Examples = tuple[Array, Array]  # Inputs and targets.

_MLP_WIDTH = 40
_LSTM_WIDTH = 20
_OUTPUT_WEIGHT_NAMES = ("head", "head_bias")
# With features of a large L2 norm, an inner learning rate that is small enough for the convolutions still changes
# the logits substantially.
_FEATURE_GAIN = 8
# The L2 norm of an adapted backbone's embedding. With twice this norm the initial predictions are overconfident, and
# meta-training can lower the loss by collapsing the embedding to a constant.
_EMBEDDING_NORM = 32
# The inner loop holds a backbone's parameters divided by this scale, which multiplies their learning rate by its
# square. At the output layer's rate, the inner steps overshoot and meta-training converges slowly.
_BACKBONE_WEIGHT_SCALE = 1 / 4
# Meta-LSTM stores about 1 kB of activations per weight and inner step.
_MAX_META_LSTM_WEIGHT_COUNT = 1_000_000


class GradientBasedHead(Head):
    """The base of heads whose context is the adapted weights of a network.

    The network is four stride-2 convolutions on images, a 40-40 MLP in regression, and a linear classifier on a
    backbone's embeddings. With `adapts_backbone` it is the backbone and a linear classifier.

    Attributes:
        steps: The number of inner steps.
        learning_rate: The inner learning rate.
        width: The number of channels of the convolutions.
        transductive: Whether to normalize activations with batch statistics, as the MAML paper does. Otherwise the
            convolutions are normalized per image, and a backbone's BatchNorm uses its stored statistics.
        output_count: The number of initial output vectors, one per class as in the papers, which limits the ways.
            With 0 all classes share one vector, so any number of ways is supported.
        adapts_backbone: Whether the inner loop updates every parameter of the backbone too, at 1/16 of the learning
            rate. The head then takes normalized images, and reads the backbone from the "backbone" collection.
    """

    can_regress = True
    steps: int = 1
    learning_rate: float = 0.1
    width: int = 64
    transductive: bool = False
    output_count: int = 0
    adapts_backbone: bool = False

    def _get_backbone(self) -> zoo.Model:
        return self.get_variable("backbone", "model")

    def _get_backbone_weights(self) -> Weights:
        params = self._get_backbone().variables["params"] if self.adapts_backbone else {}
        return {
            f"backbone{index}": parameter / _BACKBONE_WEIGHT_SCALE
            for index, parameter in enumerate(jax.tree.leaves(params))
        }

    def _apply_backbone(self, weights: Weights, images: Array) -> Array:
        """Returns the [N, E] standardized embeddings of normalized `images`, with the parameters in `weights`."""
        backbone = self._get_backbone()
        tree_structure = jax.tree.structure(backbone.variables["params"])
        params = jax.tree.unflatten(
            tree_structure,
            [_BACKBONE_WEIGHT_SCALE * weights[weight_name] for weight_name in self._get_backbone_weights()],
        )
        outputs, _ = backbone.module.apply(
            backbone.variables | {"params": params},
            images,
            self.transductive,
            method=models.call_module,
            rngs={"dropout": jax.random.key(0)},
            mutable=["batch_stats"],
        )
        embedding = outputs.embedding
        return jax.nn.standardize(embedding) * _EMBEDDING_NORM / embedding.shape[-1] ** 0.5

    def _initialize_weights(self, key: Array, inputs: Array) -> Weights:
        if self.adapts_backbone:
            inputs = jax.eval_shape(self._apply_backbone, self._get_backbone_weights(), inputs)
        weights, input_size = {}, inputs.shape[-1]
        is_image = inputs.ndim == 4
        for layer_index in range(4 if is_image else 2 * self.regression):
            kernel_shape = (3, 3, input_size, self.width) if is_image else (input_size, _MLP_WIDTH)
            weights[f"kernel{layer_index}"] = nn.initializers.lecun_uniform()(
                jax.random.fold_in(key, layer_index), kernel_shape
            )
            weights[f"bias{layer_index}"], input_size = jnp.zeros(kernel_shape[-1]), kernel_shape[-1]
        output_count = self.output_count or 1
        output_kernel = jax.random.normal(key, (input_size, output_count)) * 0.01
        return weights | {"head": output_kernel, "head_bias": jnp.zeros(output_count)}

    @nn.compact
    def get_initial_weights(self, support: Array, targets: Array) -> Weights:
        """Returns the meta-learned initialization, with one output per column of `targets`."""
        weights = self.variable("params", "start", lambda: self._initialize_weights(self.make_rng("params"), support))
        return self.resize_output_layer(weights.value, targets) | self._get_backbone_weights()

    def resize_output_layer(self, weights: Weights, targets: Array) -> Weights:
        """Returns `weights` with one output vector and bias per column of [S, ways] `targets`."""
        ways = targets.shape[-1]
        if self.output_count:
            self.validate_class_count(targets, self.output_count)
        return weights | {
            weight_name: weights[weight_name][..., :ways]
            if self.output_count
            else weights[weight_name].repeat(ways, -1)
            for weight_name in _OUTPUT_WEIGHT_NAMES
        }

    def apply_network(self, weights: Weights, x: Array) -> Array:
        """Returns the network's [N, outputs] outputs for [N, H, W, C] images or [N, E] vectors."""
        if self.adapts_backbone:
            x = self._apply_backbone(weights, x)
        for layer_index in range(sum(weight_name.startswith("kernel") for weight_name in weights)):
            if x.ndim == 4:
                x = convolve_patches(x, weights[f"kernel{layer_index}"], 2)
                x = jax.nn.standardize(x, (0, 1, 2) if self.transductive else (1, 2, 3), epsilon=1e-3)
            else:
                x = x @ weights[f"kernel{layer_index}"]
            x = nn.relu(x + weights[f"bias{layer_index}"])
        if x.ndim == 4:
            x = x.mean((1, 2))
            x = x if self.transductive else _FEATURE_GAIN * jax.nn.standardize(x, epsilon=1e-3)
        return x @ weights["head"] + weights["head_bias"]

    def compute_inner_loss(self, weights: Weights, examples: Examples) -> Array:
        """Returns the mean loss times the number of ways.

        As in the MAML authors' code, the step of one class is then independent of the number of ways.
        """
        inputs, targets = examples
        return self.compute_prediction_loss(self.apply_network(weights, inputs), targets) * targets.shape[-1]

    def predict(self, context: Any, queries: Array) -> Array:
        return self.apply_network(context, queries)


class Maml(GradientBasedHead):
    """MAML: learns an initialization from which a few gradient steps fit a task. Finn, Abbeel and Levine, 2017.

    Attributes:
        first_order: Whether the meta-gradient omits second derivatives.
    """

    first_order: bool = False

    def run_inner_loop(
        self, weights: Weights, examples: Examples, steps: int, frozen_weights: Weights | None = None
    ) -> Weights:
        """Returns `weights` after `steps` gradient steps. `frozen_weights` supplies the layers that they lack."""

        def compute_loss(trainable_weights: Weights, examples: Examples) -> Array:
            return self.compute_inner_loss((frozen_weights or {}) | trainable_weights, examples)

        return inner_loop.adapt(
            compute_loss,
            weights,
            examples,
            steps=steps,
            learning_rate=self.learning_rate,
            first_order=self.first_order,
            remat=steps > 5,
        )

    def adapt(self, support: Array, targets: Array) -> Any:
        weights, examples = self.get_initial_weights(support, targets), (support, targets)
        if self.regression or self.output_count or not self.steps:
            return self.run_inner_loop(weights, examples, self.steps)
        # While all classes share one output vector, the other layers' gradients are zero, so step 1 skips them.
        output_layer = {weight_name: weights[weight_name] for weight_name in _OUTPUT_WEIGHT_NAMES}
        output_layer = self.run_inner_loop(output_layer, examples, 1, frozen_weights=weights)
        return self.run_inner_loop(weights | output_layer, examples, self.steps - 1)


class Platipus(Maml):
    """PLATIPUS: MAML from a sampled initialization. Finn, Xu and Levine, 2018.

    Training samples from a posterior conditioned on the query gradient. Inference samples from the prior, which is
    conditioned only on the support gradient.

    Attributes:
        samples: The number of initializations sampled in inference.
        kl_weight: The weight of KL(posterior || prior) in the loss.
    """

    reports_calibration = True
    samples: int = 10
    kl_weight: float = 0.01

    @nn.compact
    def _compute_gaussian(self, distribution_name: str, weights: Weights, examples: Examples) -> tuple[Array, Array]:
        """Returns a flat mean and log std. The mean is `weights` after a gradient step of learned size."""

        def broadcast_scalar_params(role: str, initial_value: float) -> Array:
            initializer = nn.initializers.constant(initial_value)
            scalars = {
                weight_name: self.param(f"{distribution_name}_{role}_{weight_name}", initializer, ())
                for weight_name in weights
            }
            return ravel_pytree(
                {weight_name: jnp.full(array.shape, scalars[weight_name]) for weight_name, array in weights.items()}
            )[0]

        gradient = ravel_pytree(jax.grad(self.compute_inner_loss)(weights, examples))[0]
        mean = ravel_pytree(weights)[0] - self.learning_rate * broadcast_scalar_params("step", 0.1) * gradient
        return mean, broadcast_scalar_params("log_deviation", -4.0)

    def adapt(self, support: Array, targets: Array) -> Any:
        weights, examples = self.get_initial_weights(support, targets), (support, targets)
        mean, log_std = self._compute_gaussian("prior", weights, examples)
        samples = mean + jnp.exp(log_std) * jax.random.normal(self.make_rng("sample"), (self.samples, len(mean)))
        unflatten = ravel_pytree(weights)[1]
        return jax.vmap(lambda sample: self.run_inner_loop(unflatten(sample), examples, self.steps))(samples)

    def sample_predictions(self, context: Any, queries: Array) -> Array:
        return jax.vmap(lambda weights: self.apply_network(weights, queries))(context)

    def predict(self, context: Any, queries: Array) -> Array:
        predictions = self.sample_predictions(context, queries)
        if self.regression:
            return predictions.mean(0)
        return nn.logsumexp(nn.log_softmax(predictions), 0, b=1 / self.samples)

    def loss(self, support: Array, targets: Array, queries: Array, query_targets: Array) -> Array:
        """Returns the query loss from one posterior sample, plus `kl_weight` times KL(posterior || prior)."""
        weights = self.get_initial_weights(support, targets)
        prior_mean, prior_log_std = self._compute_gaussian("prior", weights, (support, targets))
        mean, log_std = self._compute_gaussian("posterior", weights, (queries, query_targets))
        unflatten = ravel_pytree(weights)[1]
        sample = unflatten(mean + jnp.exp(log_std) * jax.random.normal(self.make_rng("sample"), mean.shape))
        second_moment = jnp.exp(2 * log_std) + (mean - prior_mean) ** 2
        kl = jnp.sum(prior_log_std - log_std + second_moment / (2 * jnp.exp(2 * prior_log_std)) - 0.5)
        predictions = self.apply_network(self.run_inner_loop(sample, (support, targets), self.steps), queries)
        return self.compute_prediction_loss(predictions, query_targets) + self.kl_weight * kl


def _preprocess_lstm_input(x: Array) -> Array:
    """Encodes [...] values of any magnitude as [..., 2]: the scaled log magnitude and the sign."""
    is_small = jnp.abs(x) < jnp.exp(-10.0)
    log_magnitude = jnp.where(is_small, -1, jnp.log(jnp.abs(x) + 1e-30) / 10)
    return jnp.stack([log_magnitude, jnp.where(is_small, jnp.exp(10.0) * x, jnp.sign(x))], -1)


class MetaLstm(GradientBasedHead):
    """Meta-learner LSTM: θ ← f·θ - i·gradient per weight, with gates from an LSTM. Ravi and Larochelle, 2017."""

    output_layer_names = ("head", "forget_head", "input_head")

    @nn.compact
    def adapt(self, support: Array, targets: Array) -> Any:
        theta, unflatten = ravel_pytree(self.get_initial_weights(support, targets))
        if len(theta) > _MAX_META_LSTM_WEIGHT_COUNT:
            raise UserError(
                f"meta_lstm adapts at most {_MAX_META_LSTM_WEIGHT_COUNT:,} weights, got {len(theta):,}. "
                "Use a smaller model, or maml."
            )
        kernel_init = nn.initializers.normal(0.01)
        cell = nn.OptimizedLSTMCell(_LSTM_WIDTH, name="reader")
        forget_gate = nn.Dense(1, kernel_init=kernel_init, bias_init=nn.initializers.constant(5.0), name="forget_head")
        input_gate = nn.Dense(1, kernel_init=kernel_init, bias_init=nn.initializers.constant(-4.5), name="input_head")
        carry = (jnp.zeros((len(theta), _LSTM_WIDTH)),) * 2
        forget_activation = input_activation = jnp.zeros_like(theta)
        compute_loss_and_gradient = jax.value_and_grad(
            lambda x: self.compute_inner_loss(unflatten(x), (support, targets))
        )
        for _ in range(self.steps):
            loss, gradient = compute_loss_and_gradient(theta)
            lstm_inputs = [_preprocess_lstm_input(lstm_input) for lstm_input in (jnp.full_like(theta, loss), gradient)]
            carry, hidden_state = cell(carry, jax.lax.stop_gradient(jnp.concatenate(lstm_inputs, -1)))
            forget_activation, input_activation = (
                nn.sigmoid(gate(jnp.column_stack([hidden_state, theta, previous_activation])))[:, 0]
                for gate, previous_activation in ((forget_gate, forget_activation), (input_gate, input_activation))
            )
            # 90 * sigmoid(-4.5) is about 1, so the initial step size is about `learning_rate`. `gradient` is not
            # detached here, so that the backbone gets a gradient through the support set.
            theta = forget_activation * theta - 90 * self.learning_rate * input_activation * gradient
        return unflatten(theta)
