"""The backbone of the `router` recipe, and each domain's cached features."""

import dataclasses
import functools
import math

import numpy as np

from kd_jax import data, models, route, zoo
from kd_jax.recipes.steps.architectures import log_architecture
from kd_jax.recipes.steps.router_data import DomainData
from kd_jax.route import screening

DEFAULT_BACKBONE = "facebook/dinov2-small"
# On CIFAR-100, DINOv2 is nearly as accurate at 140 pixels as at 168, and much less accurate at 112.
_DEFAULT_MAX_INPUT_SIZE = 140
_TRAINING_IMAGES_PER_VALIDATION_IMAGE = 4


def open_backbone(source: str, image_size: int, resize: str) -> zoo.Model:
    """Opens a model without its classification head, and without the central crop of its preprocessing.

    Args:
        source: A hub name, a checkpoint or a saved classifier.
        image_size: The input height and width. 0 keeps the model's input shape unless it exceeds the default size.
        resize: The resize rule of decoding.
    """
    model = zoo.open_model(source)
    zoo.require_native(model, "A router's backbone or student")
    if not isinstance(model.module, models.Branched | models.CalibratedEnsemble | models.Probed):
        model = zoo.replace_head(model, ())
    height, width, channels = model.preprocessing.input_shape
    if image_size or height * width > _DEFAULT_MAX_INPUT_SIZE**2:
        height = width = image_size or _DEFAULT_MAX_INPUT_SIZE
    geometry = data.Geometry(height, width, channels, resize)
    model = dataclasses.replace(
        model, preprocessing=dataclasses.replace(model.preprocessing, geometry=geometry, crop=1.0)
    )
    log_architecture(source, model)
    return model


@dataclasses.dataclass(frozen=True, eq=False)
class DomainFeatures:
    """The sample of a domain's images that the feature gate is fitted on. Its features are computed on first use.

    Attributes:
        domain: The domain's images.
        cache: The backbone and the stage cache.
        per_class: The maximum number of training images per class, and four times that of validation images. 0 uses
            all images.
        seed: The seed of the sample.
    """

    domain: DomainData
    cache: route.FeatureCache
    per_class: int
    seed: int

    def _sample_indices(self, indices: np.ndarray, max_class_size: int) -> np.ndarray:
        split_indices, indices = self.domain.split_indices, np.random.default_rng(self.seed).permutation(indices)
        labels = data.remap_labels(split_indices.source, split_indices.classes)[indices]
        class_positions = data.group_indices_by_class(labels, len(split_indices.classes))
        return np.sort(np.concatenate([indices[positions[: max_class_size or None]] for positions in class_positions]))

    @functools.cached_property
    def train_indices(self) -> np.ndarray:
        """The source indices of the sampled training images."""
        return self._sample_indices(self.domain.split_indices.train, self.per_class)

    @functools.cached_property
    def val_indices(self) -> np.ndarray:
        """The source indices of the sampled validation images."""
        max_class_size = math.ceil(self.per_class / _TRAINING_IMAGES_PER_VALIDATION_IMAGE)
        return self._sample_indices(self.domain.split_indices.val, max_class_size)

    @functools.cached_property
    def train(self) -> data.Dataset:
        """The sampled training images, at the backbone's geometry."""
        return self.domain.read_lazily(self.train_indices, self.cache.backbone.preprocessing.geometry)

    @functools.cached_property
    def val(self) -> data.Dataset:
        """The sampled validation images, at the backbone's geometry."""
        return self.domain.read_lazily(self.val_indices, self.cache.backbone.preprocessing.geometry)

    @functools.cached_property
    def val_features(self) -> route.Features:
        """The backbone's features of `val`."""
        return self.cache.extract_features(self.val.images, f"{self.domain.name}, validation features")

    @functools.cached_property
    def screening_features(self) -> screening.ScreeningFeatures:
        """The colour and edge features of the sampled images."""
        geometry = dataclasses.replace(screening.GEOMETRY, resize=self.domain.geometry.resize)
        train, val = (self.domain.read_lazily(indices, geometry) for indices in (self.train_indices, self.val_indices))
        return screening.extract_screening_features(
            train, val, self.cache.stages, f"{self.domain.name}, screening features"
        )

    def fit_domain(self) -> route.FeatureDomain:
        """Returns the domain's statistics and linear head."""
        domain_name = self.domain.name
        train_features = self.cache.extract_features(self.train.images, f"{domain_name}, training features")
        return route.FeatureDomain.from_features(domain_name, self.train, train_features, self.val, self.val_features)

    def compute_label_accuracy(self, feature_domain: route.FeatureDomain) -> float:
        """Returns the accuracy on `val` of the linear head or the experts of `feature_domain`."""
        probabilities = feature_domain.compute_probabilities(self.val_features.embedding, self.val.images)
        return float(np.mean(probabilities.argmax(1) == self.val.labels))
