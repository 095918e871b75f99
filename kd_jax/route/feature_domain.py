"""A domain of the feature gate: the statistics of its features, and the classifier that predicts its labels."""

import dataclasses
import functools

import numpy as np

from kd_jax.data import ArrayOrLazy, Dataset
from kd_jax.errors import UserError, format_name_list
from kd_jax.route.domain import Domain
from kd_jax.route.features import Features
from kd_jax.route.gaussians import ClassStatistics, GaussianClassifier, compute_log_softmax, fit_temperature


@dataclasses.dataclass(frozen=True, eq=False)
class FeatureDomain:
    """The state that a `FeatureRouter` stores for one domain, which is independent of the other domains.

    Attributes:
        name: The domain's name.
        classes: The class names, in label order.
        embedding_statistics: The per-class statistics of the training images' embeddings.
        low_level_statistics: The statistics of their low-level features, as one class.
        head_temperature: The divisor of the linear head's logits.
        ensemble: The experts that predict the labels, or None if the linear head does.
    """

    name: str
    classes: tuple[str, ...]
    embedding_statistics: ClassStatistics
    low_level_statistics: ClassStatistics
    head_temperature: float = 1.0
    ensemble: Domain | None = None

    @classmethod
    def from_features(
        cls, domain_name: str, train: Dataset, train_features: Features, val: Dataset, val_features: Features
    ) -> FeatureDomain:
        """Creates a domain whose labels the linear head predicts. It reads no image.

        Args:
            domain_name: The domain's name.
            train: The training set, with at least one image per class.
            train_features: The result of `extract_features` for `train.images`.
            val: The validation set, on which `head_temperature` is fitted.
            val_features: The result of `extract_features` for `val.images`.
        """
        if empty_classes := set(train.classes) - {train.classes[label] for label in np.unique(train.labels)}:
            raise UserError(
                f"train has no image of {format_name_list(sorted(empty_classes))} in the domain {domain_name}."
            )
        domain = cls(
            domain_name,
            train.classes,
            ClassStatistics.from_examples(train_features.embedding, train.labels, len(train.classes)),
            ClassStatistics.from_examples(train_features.low_level, np.zeros(len(train), int), 1),
        )
        temperature = fit_temperature(domain.head.compute_logits(val_features.embedding), val.labels)
        return dataclasses.replace(domain, head_temperature=temperature)

    @functools.cached_property
    def head(self) -> GaussianClassifier:
        """The linear classifier of the domain's embeddings."""
        return GaussianClassifier.from_statistics(self.embedding_statistics)

    def compute_probabilities(self, embedding: np.ndarray, images: ArrayOrLazy) -> np.ndarray:
        """Returns [N, num_classes] probabilities: the experts' for [N, H, W, C] `images`, or else the head's.

        Args:
            embedding: [N, D] embeddings of `images`.
            images: uint8 images, which are read only if the domain has an `ensemble`.
        """
        if self.ensemble:
            return self.ensemble(images)
        return np.exp(compute_log_softmax(self.head.compute_logits(embedding) / self.head_temperature))
