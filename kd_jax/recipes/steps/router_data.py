"""Loading the domains of the `router` recipe."""

import dataclasses
import functools
from collections.abc import Sequence

import numpy as np

from kd_jax import data, zoo
from kd_jax.data.lazy_decoding import create_lazy_dataset
from kd_jax.errors import UserError, format_name_list, validate_choice
from kd_jax.recipes.settings import DataSettings
from kd_jax.recipes.steps import datasets
from kd_jax.recipes.steps.intensity import format_intensity_range, merge_intensity_ranges
from kd_jax.recipes.steps.training_choices import TrainingChoices, make_training_choices


@dataclasses.dataclass(frozen=True, kw_only=True)
class RouterDataSettings(DataSettings):
    """The `data` group of the `router` recipe, which applies to every domain."""

    channels: int


@dataclasses.dataclass(frozen=True, eq=False)
class DomainData:
    """A domain's images, which are decoded on first use.

    Attributes:
        name: The domain's name.
        split_indices: The images and classes.
        geometry: The input geometry of the networks that are trained from scratch. For 8-bit images it has no
            intensity range, so that adding a domain of another bit depth does not invalidate this domain's stages.
        saved_experts: The experts to use instead of training any.
        settings: The augmentation and class balancing.
    """

    name: str
    split_indices: data.SplitIndices
    geometry: data.Geometry
    saved_experts: tuple[zoo.Model, ...]
    settings: RouterDataSettings

    @functools.cached_property
    def splits(self) -> data.Splits:
        """The images, decoded at `geometry`."""
        return self.split_indices.read(self.geometry)

    @functools.cached_property
    def choices(self) -> TrainingChoices:
        """The experts' augmentation and class balancing."""
        if self.saved_experts:
            return TrainingChoices(data.Augment(), False, [])
        return make_training_choices(self.settings, self.split_indices, self.splits.train, f"the domain {self.name}")

    def _apply_intensity_range(self, geometry: data.Geometry) -> data.Geometry:
        return dataclasses.replace(geometry, intensity_range=self.geometry.intensity_range)

    def read_cached(self, indices: np.ndarray, geometry: data.Geometry) -> data.Dataset:
        """Returns the images at the source `indices`, from the image cache of `geometry` with the domain's range."""
        return self.split_indices.read_datasets(self._apply_intensity_range(geometry), indices)[0]

    def read_lazily(self, indices: np.ndarray, geometry: data.Geometry) -> data.Dataset:
        """Returns the same images as `read_cached`, but decodes them on demand and does not cache them."""
        split_indices = self.split_indices
        return create_lazy_dataset(
            split_indices.source, split_indices.classes, indices, self._apply_intensity_range(geometry)
        )


def load_domains(
    domain_specs: Sequence[str],
    saved_expert_specs: Sequence[str],
    settings: RouterDataSettings,
    seed: int,
    upstream_hashes: np.ndarray,
) -> tuple[dict[str, DomainData], data.Geometry]:
    """Splits and validates every domain.

    Args:
        domain_specs: The domains, as `[NAME=]SOURCE[#CLASSES]`.
        saved_expert_specs: The saved experts, as `DOMAIN=MODEL`.
        settings: The source options, split sizes, input shape and augmentation.
        seed: The seed of the splits.
        upstream_hashes: [N] hashes of the training images of the saved experts and of a saved backbone.

    Returns:
        The domains sorted by name, so that their order in the config does not affect the result; and the geometry of
        the networks that are trained from scratch, with the intensity range of all domains.
    """
    parsed_specs = data.parse_domain_specs(domain_specs)
    geometry = data.Geometry(settings.size, settings.size, settings.channels, settings.resize)
    saved_experts: dict[str, list[zoo.Model]] = {domain_name: [] for domain_name in parsed_specs}
    for domain_name, _, expert_path in (expert_spec.partition("=") for expert_spec in saved_expert_specs):
        validate_choice("domain in saved_experts (DOMAIN=MODEL):", domain_name, parsed_specs)
        saved_experts[domain_name].append(zoo.load(expert_path))
    indices_by_domain = {
        domain_name: datasets.select_splits(
            dataclasses.replace(settings, source=source, classes=classes), seed, upstream_hashes
        )
        for domain_name, (source, classes) in sorted(parsed_specs.items())
    }
    intensity_ranges = {
        domain_name: split_indices.choose_geometry().intensity_range
        for domain_name, split_indices in indices_by_domain.items()
    }
    shared_geometry = dataclasses.replace(geometry, intensity_range=merge_intensity_ranges(intensity_ranges))
    domains = {
        domain_name: DomainData(
            domain_name,
            split_indices,
            shared_geometry if intensity_ranges[domain_name] else geometry,
            tuple(saved_experts[domain_name]),
            settings,
        )
        for domain_name, split_indices in indices_by_domain.items()
    }
    for domain in domains.values():
        _validate_domain(domain)
    return domains, shared_geometry


def _validate_domain(domain: DomainData) -> None:
    split_indices, intensity_range = domain.split_indices, domain.geometry.intensity_range
    is_multi_label = split_indices.source.label_type == "multi"
    if is_multi_label or not (len(split_indices.val) and len(split_indices.test)):
        raise UserError(
            f"The domain {domain.name} must be single-label and have validation and test images, got "
            f"multi_label={is_multi_label}, {len(split_indices.val)} and {len(split_indices.test)} images."
        )
    for expert in domain.saved_experts:
        if expert.classes != split_indices.classes:
            raise UserError(
                f"A model for the domain {domain.name} in config.saved_experts must have the classes "
                f"[{format_name_list(split_indices.classes)}], got [{format_name_list(expert.classes)}]."
            )
        expert_range = expert.preprocessing.geometry.intensity_range
        if expert_range and intensity_range and expert_range != intensity_range:
            raise UserError(
                f"The model for {domain.name} in config.saved_experts has the intensity range "
                f"{format_intensity_range(expert_range)}, but the router needs "
                f"{format_intensity_range(intensity_range)}. Remove that entry to train the domain's experts."
            )


def select_unseen_domains(domain_specs: Sequence[str], settings: RouterDataSettings) -> dict[str, data.SplitIndices]:
    """Returns name -> splits of the out-of-distribution domains `domain_specs`, given as `[NAME=]SOURCE[#CLASSES]`."""
    return {
        domain_name: data.split_source(
            datasets.open_source(dataclasses.replace(settings, source=path)), classes=classes
        )
        for domain_name, (path, classes) in data.parse_domain_specs(domain_specs).items()
    }
