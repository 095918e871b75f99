"""The `router` recipe: fit a gate that predicts an image's domain, and a classifier for each domain."""

import dataclasses
import functools
import logging
import os
from collections.abc import Mapping
from typing import Any

from ml_collections import ConfigDict

from kd_jax import data, route, zoo
from kd_jax.errors import UserError, validate_choice
from kd_jax.recipes.recipe import Recipe, RecipeResult, RunContext
from kd_jax.recipes.settings import ModelSettings, RunSettings, TrainSettings, read_settings
from kd_jax.recipes.steps import datasets, router_scoring
from kd_jax.recipes.steps.router_data import DomainData, RouterDataSettings, load_domains, select_unseen_domains
from kd_jax.recipes.steps.router_features import DEFAULT_BACKBONE, DomainFeatures, open_backbone
from kd_jax.recipes.steps.router_networks import NetworkTrainer
from kd_jax.recipes.steps.router_selection import GateSelector
from kd_jax.recipes.steps.router_student import (
    RouterStudentSettings,
    create_student_trainer,
    distill_router,
    select_student,
)
from kd_jax.report.costs import create_cost_table
from kd_jax.report.router_figures import create_gate_table, create_router_figures
from kd_jax.route.profiling import GateCandidate
from kd_jax.training import Stages, train_classifier
from kd_jax.zoo.hub import HubError

logger = logging.getLogger(__name__)

METHODS = ("auto", "features", "gate", *route.RULES)


@dataclasses.dataclass(frozen=True, kw_only=True)
class _GateSettings(ModelSettings):
    backbone: str
    size: int
    per_class: int
    train: TrainSettings


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Settings(RunSettings):
    domains: tuple[str, ...]
    method: str
    experts: tuple[str, ...]
    saved_experts: tuple[str, ...]
    screening: bool
    false_rejection: float
    unseen: tuple[str, ...]
    data: RouterDataSettings
    smoothing: float
    train: TrainSettings
    gate: _GateSettings
    student: RouterStudentSettings

    def __post_init__(self) -> None:
        validate_choice("routing method", self.method, METHODS)
        if not 0 <= self.false_rejection < 1:
            raise UserError(f"config.false_rejection must be in [0, 1), got {self.false_rejection}.")
        if self.false_rejection and self.method in route.RULES:
            raise UserError(f"config.false_rejection requires a gate, got config.method={self.method!r}.")
        if self.gate.backbone != "auto" and self.method not in ("auto", "features"):
            raise UserError(f"config.gate.backbone requires config.method='auto' or 'features', got {self.method!r}.")
        if self.student.model and self.method in route.RULES:
            raise UserError(f"config.student.model requires a gate, got config.method={self.method!r}.")
        if self.student.model and self.false_rejection:
            raise UserError(
                f"config.student.model requires config.false_rejection=0, got {self.false_rejection}: "
                "a classifier cannot reject images."
            )
        if len(self.domains) < 2:
            raise UserError(f"config.domains must list at least two domains, separated by commas, got {self.domains}.")
        for architecture in (*self.experts, self.gate.model):
            if ":" in architecture:  # A saved router could not load a custom module again.
                raise UserError(
                    f"config.experts and config.gate.model must be built-in architectures, got {architecture!r}."
                )


def run(config: ConfigDict, context: RunContext) -> RecipeResult:
    """Fits the router, optionally distils it, and scores the result on every domain's test split."""
    settings, stages = read_settings(_Settings, config), context.stages

    # Load the data and build the models. All settings are validated before any feature is computed.
    domains, geometry = load_domains(
        settings.domains, settings.saved_experts, settings.data, settings.seed, context.upstream_hashes
    )
    unseen_domains = select_unseen_domains(settings.unseen, settings.data)
    trainer = _create_network_trainer(settings, domains, geometry, stages)
    backbone, backbone_notes = _open_backbone(settings)
    student_trainer = None
    if settings.student.model:
        student_trainer = create_student_trainer(
            settings.student,
            domains,
            geometry,
            settings,
            stages,
            smoothing=settings.smoothing,
            has_backbone=bool(backbone),
        )

    # Fit the router and the student, without reading test images.
    method, router, candidates, selection_notes = _fit_router(settings, trainer, backbone, stages)
    student, student_notes = None, list[str]()
    if student_trainer:
        assert isinstance(router, route.FeatureRouter | route.GateRouter)
        student = distill_router(router, domains, student_trainer, settings.student.blends)
        student, student_notes = select_student(student_trainer, student)

    # Evaluate on each domain's test split.
    test_splits = router_scoring.read_test_splits(router, domains)
    duplicate_masks = {
        domain_name: domain.split_indices.compute_test_duplicate_mask(context.upstream_hashes)
        for domain_name, domain in domains.items()
    }
    router_predictions, gate_metrics = router_scoring.predict_test_splits(router, test_splits, stages)
    predictions = router_scoring.predict_with_student(student, domains) if student else router_predictions
    scores = router_scoring.score_predictions(predictions, test_splits, duplicate_masks)
    costs = route.profile_router(router, test_splits)
    cost_note = (
        f"Routing among {', '.join(domains)} by {method}. Inference takes "
        f"{costs['thousand_images_seconds']:.2f} s per 1,000 images. Weights: {costs['weights_megabytes']:.1f} MB."
    )
    recipe_result = RecipeResult(
        functools.partial(route.save, router),
        scores.metrics | gate_metrics | router_scoring.evaluate_rejection(router, unseen_domains, stages),
        ({"wrongly rejected": "rejected"} if settings.false_rejection else {}) | scores.headlines,
        [cost_note, *backbone_notes, *selection_notes, *trainer.notes, *scores.notes],
        lambda: [
            *([create_cost_table({"student": student}, {"student": scores.metrics["cdcl"]})] if student else []),
            *([create_gate_table(candidates)] if candidates else []),
            *create_router_figures(route.Assessment.from_predictions(predictions)),
        ],
        datasets.collect_training_hashes(*(domain.split_indices for domain in domains.values())),
    )
    recipe_result.metrics |= {
        f"{candidate.method}_validation_cdcl": candidate.validation_cdcl for candidate in candidates
    }
    if not (student and student_trainer):
        recipe_result.metrics |= costs
        return recipe_result

    # The student replaces the router as the run's model.
    student_megabytes = zoo.count_variable_bytes(student) / 1e6
    recipe_result.save = functools.partial(zoo.save, student)
    recipe_result.calibration_images = (student_trainer.train.images,)
    recipe_result.metrics |= route.summarize_with_deduplication(router_predictions, duplicate_masks, "router_")
    recipe_result.metrics |= {f"router_{cost_name}": cost for cost_name, cost in costs.items()}
    recipe_result.metrics["weights_megabytes"] = student_megabytes
    recipe_result.headlines = {"the router's CDCL": "router_cdcl"} | recipe_result.headlines
    recipe_result.notes += student_trainer.choices.notes + student_notes
    recipe_result.notes.append(
        f"The saved model is a classifier of {student_megabytes:.1f} MB for all domains, not the router."
    )
    return recipe_result


def _fit_router(
    settings: _Settings, trainer: NetworkTrainer, backbone: zoo.Model | None, stages: Stages
) -> tuple[str, route.Router, list[GateCandidate], list[str]]:
    """Returns the method that was used, its router, the gates that were measured, and notes on the choices."""
    if settings.method in route.RULES:
        return settings.method, trainer.train_rule_router(settings.method), [], []
    if not backbone:
        return "gate", trainer.train_gate_router(settings.false_rejection), [], []
    feature_cache = route.FeatureCache(backbone, stages)
    domain_features = [
        DomainFeatures(domain, feature_cache, settings.gate.per_class, settings.seed)
        for domain in trainer.domains.values()
    ]
    selector = GateSelector(domain_features, trainer, settings.screening, settings.false_rejection)
    candidates = selector.compare_gates() if settings.method == "auto" else [selector.fit_feature_gate()]
    return candidates[0].method, candidates[0].router, candidates, selector.notes


def _create_network_trainer(
    settings: _Settings, domains: dict[str, DomainData], geometry: data.Geometry, stages: Stages
) -> NetworkTrainer:
    return NetworkTrainer(
        domains=domains,
        geometry=geometry,
        expert_architectures=settings.experts,
        expert_train=settings.train,
        should_pad_experts=settings.method == "cms_cmm_opt",
        gate_architecture=settings.gate.model,
        gate_train=settings.gate.train,
        run_settings=settings,
        train_classifier=functools.partial(train_classifier, smoothing=settings.smoothing, stages=stages),
    )


def _open_backbone(settings: _Settings) -> tuple[zoo.Model | None, list[str]]:
    """Returns the feature gate's backbone, or None if the run has no feature gate; and a note if it is unavailable."""
    gate_settings = settings.gate
    is_optional = settings.method == "auto" and gate_settings.backbone == "auto"
    if settings.method not in ("auto", "features") or (is_optional and gate_settings.model != "auto"):
        return None, []
    backbone_source = DEFAULT_BACKBONE if gate_settings.backbone == "auto" else gate_settings.backbone
    try:
        return open_backbone(backbone_source, gate_settings.size, settings.data.resize), []
    except HubError as error:
        if not is_optional:
            raise UserError(f"{error} --config.method=gate needs no backbone, and works offline.") from error
    note = (
        f"WARNING: The backbone {backbone_source} could not be downloaded, so the gate is trained from scratch, "
        "which is much less accurate on photographs. Set config.gate.backbone to a local copy, or "
        "config.method=gate to skip it."
    )
    logger.warning("%s", note)
    return None, [note]


def _list_input_models(fields: Mapping[str, Any]) -> list[str]:
    saved_experts = [expert_spec.partition("=")[2] for expert_spec in fields["saved_experts"]]
    return [*saved_experts, fields["gate.backbone"], fields["student.model"]]


def _list_domain_sources(fields: Mapping[str, Any]) -> list[str]:
    """Returns "SOURCE#CLASSES" per domain: a domain's name does not identify its data, but its classes do."""
    specs = data.parse_domain_specs(fields["domains"]).values()
    return [os.path.normpath(source) + (f"#{';'.join(classes)}" if classes else "") for source, classes in specs]


RECIPE = Recipe(run, input_models=_list_input_models, data_sources=_list_domain_sources, is_incremental=True)
