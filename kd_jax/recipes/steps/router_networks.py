"""The networks that the `router` recipe trains from scratch: the experts and the trained gate."""

import dataclasses
import zlib
from collections.abc import Callable, Mapping
from typing import Any

import flax.linen as nn

from kd_jax import data, models, route, zoo
from kd_jax.errors import UserError
from kd_jax.recipes.settings import RunSettings, TrainSettings
from kd_jax.recipes.steps.architectures import log_architecture
from kd_jax.recipes.steps.initialization import choose_default_architecture
from kd_jax.recipes.steps.router_data import DomainData
from kd_jax.recipes.steps.training_choices import create_augment


@dataclasses.dataclass(eq=False, kw_only=True)
class NetworkTrainer:
    """Trains networks on demand. The constructor validates every architecture and plan.

    Attributes:
        domains: Domain name -> data, sorted by name.
        geometry: The input geometry of the gate and of the rule-based routers.
        expert_architectures: The architectures to train for a domain without saved experts.
        expert_train: The experts' optimizer and training length.
        should_pad_experts: Whether every expert has as many outputs as the largest domain has classes.
        gate_architecture: The gate's architecture, or "auto".
        gate_train: The gate's optimizer and training length.
        run_settings: The seed, precision and `remat`.
        train_classifier: `training.train_classifier`, with its `smoothing` and `stages` bound.
        ensembles: Domain name -> the result of `train_experts`, for the domains that it was called for.
    """

    domains: Mapping[str, DomainData]
    geometry: data.Geometry
    expert_architectures: tuple[str, ...]
    expert_train: TrainSettings
    should_pad_experts: bool
    gate_architecture: str
    gate_train: TrainSettings
    run_settings: RunSettings
    train_classifier: Callable[..., zoo.Model]
    ensembles: dict[str, route.Domain] = dataclasses.field(default_factory=dict)

    def __post_init__(self) -> None:
        if self.gate_architecture == "auto":
            self.gate_architecture = choose_default_architecture(self.geometry, 16)
        for architecture in (*self.expert_architectures, self.gate_architecture):
            self._build_module(architecture, 0)
        for train_settings in (self.expert_train, self.gate_train):
            train_settings.create_plan(sum(len(domain.split_indices.train) for domain in self.domains.values()))

    @property
    def expert_counts(self) -> dict[str, int]:
        """Domain name -> the number of experts that `train_experts` returns."""
        return {
            domain_name: len(domain.saved_experts or self.expert_architectures)
            for domain_name, domain in self.domains.items()
        }

    @property
    def notes(self) -> list[str]:
        """The augmentation and balancing decisions of the domains whose experts were trained."""
        return [note for domain_name in sorted(self.ensembles) for note in self.domains[domain_name].choices.notes]

    def _build_module(self, architecture: str, output_count: int) -> nn.Module:
        return models.build(architecture, output_count, **self.run_settings.module_options)

    def _train_model(
        self, module: nn.Module, train: data.Dataset, geometry: data.Geometry, seed: int, **training_arguments: Any
    ) -> zoo.Model:
        model = zoo.create(module, zoo.Preprocessing.measure(train.images, geometry), train.classes, seed=seed)
        log_architecture(training_arguments["name"], model)
        return zoo.convert_for_inference(self.train_classifier(model, train, seed=seed, **training_arguments))

    def _train_expert(self, domain: DomainData, architecture: str, expert_number: int) -> zoo.Model:
        padded_domains = self.domains.values() if self.should_pad_experts else [domain]
        output_count = max(len(padded_domain.split_indices.classes) for padded_domain in padded_domains)
        return self._train_model(
            self._build_module(architecture, output_count),
            domain.splits.train,
            domain.geometry,
            seed=zlib.crc32(f"{self.run_settings.seed} {expert_number}".encode()) // 2,
            plan=self.expert_train.create_plan(len(domain.split_indices.train)),
            augment=domain.choices.augment,
            balance=domain.choices.balance,
            name=f"{domain.name}, expert {expert_number} ({architecture})",
        )

    def train_experts(self, domain_name: str) -> route.Domain:
        """Returns the saved or newly trained experts of the domain `domain_name`, weighted by validation accuracy."""
        if domain_name not in self.ensembles:
            domain = self.domains[domain_name]
            experts = domain.saved_experts or tuple(
                self._train_expert(domain, architecture, expert_number)
                for expert_number, architecture in enumerate(self.expert_architectures, 1)
            )
            self.ensembles[domain_name] = route.Domain.from_validation_accuracy(domain_name, experts, domain.splits.val)
        return self.ensembles[domain_name]

    def _train_all_experts(self) -> list[route.Domain]:
        for domain_name, expert_count in self.expert_counts.items():
            if not expert_count:
                raise UserError(
                    f"config.experts is empty, and config.saved_experts has no entry for the domain {domain_name}."
                )
        return list(map(self.train_experts, self.domains))

    def train_rule_router(self, rule: str) -> route.RuleRouter:
        """Trains every domain's experts, and returns the router of `rule`, which is one of `route.RULES`."""
        route.validate_rule(
            rule,
            {domain_name: expert_count for domain_name, expert_count in self.expert_counts.items() if expert_count},
        )
        val_splits = [domain.splits.val for domain in self.domains.values()]
        return route.fit_rule(self._train_all_experts(), self.geometry, rule, val_splits)

    def train_gate_router(self, false_rejection: float) -> route.GateRouter:
        """Trains every domain's experts and the gate, and returns the result of `route.fit_gate`."""
        ensembles, domains = self._train_all_experts(), list(self.domains.values())
        train_splits, val_splits, _ = zip(*(domain.splits for domain in domains))
        pooled_train = route.pool_domains(list(self.domains), train_splits)
        gate = self._train_model(
            self._build_module(self.gate_architecture, len(pooled_train.classes)),
            pooled_train,
            self.geometry,
            self.run_settings.seed,
            plan=self.gate_train.create_plan(sum(map(len, train_splits))),
            augment=create_augment(dataclasses.replace(domains[0].settings, augment="gentle"), self.geometry.channels),
            # Pooling gives each domain equal weight, so unequal class counts alone are not an imbalance.
            balance=any(domain.choices.balance for domain in domains),
            name="gate",
        )
        return route.fit_gate(ensembles, gate, train_splits, val_splits, false_rejection)
