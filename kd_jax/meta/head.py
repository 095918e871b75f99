"""The interface of every few-shot method: adapt to a support set, then predict the queries."""

from typing import Any, ClassVar

import flax.linen as nn
import optax
from jax import Array

from kd_jax.errors import UserError
from kd_jax.losses import compute_class_centres


def compute_prototypes(features: Array, targets: Array) -> Array:
    """Applies `losses.compute_class_centres` to features of any rank.

    Args:
        features: [S, ...] embeddings or feature maps.
        targets: [S, ways] one-hot labels.

    Returns:
        [ways, ...] class means, zero for a class with no example.
    """
    centres = compute_class_centres(features.reshape(len(features), -1), targets.argmax(-1), targets.shape[-1])
    return centres.reshape(-1, *features.shape[1:])


class Head(nn.Module):
    """A few-shot method, applied to the features of one task with S support examples and Q queries.

    A subclass implements `adapt` and `predict`, and may override `loss`. No query may affect the prediction for
    another. Random keys come from `self.make_rng("sample")`. A `Learner` runs its head with full float32 matrix
    products on every device, unless the head is the whole image network.

    Attributes:
        input_kind: The backbone output that the head takes: "embedding" ([N, E]), "map" (the last [N, H, W, C]
            feature map) or "maps" (a tuple of the last three feature maps, for segmentation).
        output_layer_names: The layers that the optimizer treats as output layers, which use AdamW instead of Muon.
        delayed_parameter_names: Layers or parameters, of the head or the backbone, that get no gradient during
            the first fifth of training. Each name matches one whole component of a parameter path.
        reports_calibration: Whether runs report the calibration error.
        separates_classes: For segmentation, whether the logits of different objects are comparable, so that several
            classes can be segmented at once. Otherwise all classes of a support set form one object.
        can_regress: Whether the head supports `regression`.
        regression: Whether targets are real values instead of one-hot labels.
    """

    input_kind: ClassVar[str] = "embedding"
    output_layer_names: ClassVar[tuple[str, ...]] = ("head",)
    delayed_parameter_names: ClassVar[tuple[str, ...]] = ()
    reports_calibration: ClassVar[bool] = False
    separates_classes: ClassVar[bool] = False
    can_regress: ClassVar[bool] = False

    regression: bool = False

    def adapt(self, support: Any, targets: Array) -> Any:
        """Returns the context for `predict`, a pytree, from [S, ...] features and [S, ways] one-hot targets."""
        return support, targets

    def predict(self, context: Any, queries: Any) -> Array:
        """Returns [Q, ways] logits from the result of `adapt` and [Q, ...] query features."""
        raise NotImplementedError

    def sample_predictions(self, context: Any, queries: Any) -> Array:
        """Returns [samples, Q, outputs] predictions, one per sampled predictor. By default `samples` is 1."""
        return self.predict(context, queries)[None]

    def __call__(self, support: Any, targets: Array, queries: Any) -> Array:
        return self.predict(self.adapt(support, targets), queries)

    def validate_class_count(self, targets: Array, max_class_count: int) -> None:
        """Raises a `UserError` if the [S, ways] one-hot `targets` have more than `max_class_count` classes."""
        if targets.shape[1] > max_class_count:
            raise UserError(
                f"This {type(self).__name__} was trained with ways={max_class_count}, so it supports at most "
                f"{max_class_count} classes, got {targets.shape[1]}."
            )

    def compute_prediction_loss(self, predictions: Array, targets: Array) -> Array:
        """Returns the mean cross-entropy of [Q, ways] logits, or the mean squared error with `regression`."""
        if self.regression:
            return ((predictions - targets) ** 2).mean()
        return optax.softmax_cross_entropy(predictions, targets).mean()

    def loss(self, support: Any, targets: Array, queries: Any, query_targets: Array) -> Array:
        """Returns the scalar training loss of one task. No other method receives `query_targets`.

        Args:
            support: [S, ...] support features.
            targets: [S, ways] one-hot labels, [S, 1] regression targets or [S, H, W] masks.
            queries: [Q, ...] query features.
            query_targets: The targets of the Q queries, in the format of `targets`.
        """
        return self.compute_prediction_loss(self(support, targets, queries), query_targets)
