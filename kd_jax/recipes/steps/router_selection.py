"""Choosing on validation images between each domain's linear head and its experts, and between the two gates."""

import dataclasses
import logging
from collections.abc import Sequence

from kd_jax import route
from kd_jax.recipes.steps.intensity import set_intensity_range
from kd_jax.recipes.steps.router_features import DomainFeatures
from kd_jax.recipes.steps.router_networks import NetworkTrainer
from kd_jax.route import screening
from kd_jax.route.profiling import GateCandidate

logger = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True, eq=False)
class GateSelector:
    """Fits the candidate routers, and trains only the networks that may be chosen.

    Attributes:
        domain_features: Each domain's images and features, sorted by name.
        trainer: Trains the experts and the trained gate.
        is_screening_enabled: If False, every network is trained and measured.
        false_rejection: The fraction of in-distribution images to reject.
        notes: One sentence per decision made so far. Each is also logged.
    """

    domain_features: Sequence[DomainFeatures]
    trainer: NetworkTrainer
    is_screening_enabled: bool
    false_rejection: float
    notes: list[str] = dataclasses.field(default_factory=list)

    def _add_note(self, note: str) -> None:
        logger.info("%s", note)
        self.notes.append(note)

    def _find_reason_to_skip(self, domain_features: Sequence[DomainFeatures], pretrained_accuracy: float) -> str:
        """Returns why training from scratch on `domain_features` is unlikely to exceed `pretrained_accuracy`, or ""."""
        if not all(self.trainer.expert_counts[features.domain.name] for features in domain_features):
            return "config.experts is empty"
        if not self.is_screening_enabled:
            return ""
        baseline_accuracy = screening.compute_baseline_accuracy(
            [features.screening_features for features in domain_features]
        )
        if screening.should_train_from_scratch(baseline_accuracy, pretrained_accuracy):
            return ""
        return f"the screening baseline scores {baseline_accuracy:.1%}"

    def _fit_domain(self, features: DomainFeatures) -> route.FeatureDomain:
        """Returns the domain with its experts if they are more accurate than its linear head."""
        domain_name, head_domain = features.domain.name, features.fit_domain()
        head_accuracy = features.compute_label_accuracy(head_domain)
        head_score_text = f"validation accuracy {head_accuracy:.1%}"
        if not features.domain.saved_experts and (reason := self._find_reason_to_skip([features], head_accuracy)):
            self._add_note(
                f"Labels of {domain_name}: the linear head ({head_score_text}). No expert was trained: {reason}."
            )
            return head_domain
        expert_domain = dataclasses.replace(head_domain, ensemble=self.trainer.train_experts(domain_name))
        expert_accuracy = features.compute_label_accuracy(expert_domain)
        if expert_accuracy > head_accuracy:
            self._add_note(
                f"Labels of {domain_name}: the experts "
                f"(validation accuracy {expert_accuracy:.1%}; head {head_accuracy:.1%})."
            )
            return expert_domain
        self._add_note(f"Labels of {domain_name}: the linear head ({head_score_text}; experts {expert_accuracy:.1%}).")
        return head_domain

    def fit_feature_gate(self) -> GateCandidate:
        """Returns the feature gate's router."""
        val_splits = {features.domain.name: features.val for features in self.domain_features}
        domains = list(map(self._fit_domain, self.domain_features))
        val_features = {features.domain.name: features.val_features for features in self.domain_features}
        backbone = set_intensity_range(self.domain_features[0].cache.backbone, self.trainer.geometry.intensity_range)
        router = route.fit_feature_gate(
            domains, backbone, list(val_splits.values()), list(val_features.values()), self.false_rejection
        )
        predictions = route.predict_domains(dataclasses.replace(router, thresholds=None), val_splits, val_features)
        validation_cdcl = route.Assessment.from_predictions(predictions).overall["balanced_cdcl"]
        return GateCandidate("features", router, val_splits, validation_cdcl)

    def _train_gate(self) -> GateCandidate:
        router = self.trainer.train_gate_router(self.false_rejection)
        val_splits = {
            features.domain.name: features.domain.read_lazily(features.val_indices, router.geometry)
            for features in self.domain_features
        }
        assessment = route.assess(dataclasses.replace(router, thresholds=None), val_splits)
        return GateCandidate("gate", router, val_splits, assessment.overall["balanced_cdcl"])

    def compare_gates(self) -> list[GateCandidate]:
        """Returns the measured candidates, best first. On a tie, the trained gate is first, since it is smaller."""
        feature_gate = self.fit_feature_gate()
        if reason := self._find_reason_to_skip(self.domain_features, feature_gate.validation_cdcl):
            self._add_note(
                f"Gate: features (validation CDCL {feature_gate.validation_cdcl:.1%}). No gate was trained: {reason}."
            )
            return [feature_gate]
        best_candidate, second_best_candidate = sorted(
            [self._train_gate(), feature_gate], key=lambda candidate: -candidate.validation_cdcl
        )
        self._add_note(
            f"Gate: {best_candidate.method} (validation CDCL {best_candidate.validation_cdcl:.1%}; "
            f"{second_best_candidate.method} {second_best_candidate.validation_cdcl:.1%})."
        )
        return [best_candidate, second_best_candidate]
