"""Routers that run every expert and choose the domain by a fixed rule."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from kd_jax.data import ArrayOrLazy, Dataset, Geometry
from kd_jax.errors import UserError, format_name_list, validate_choice
from kd_jax.route import scores
from kd_jax.route.domain import Domain, run_experts
from kd_jax.route.router import Routes

RULES = ("cms_cmm", "cms_cmm_opt", "votes", "fusion")
_SPARE_WEIGHT_GRID = (0.0, 0.3, 1.0, 3.0, 10.0, 30.0, 100.0, 300.0, 1000.0)


def validate_rule(rule: str, expert_counts: dict[str, int]) -> None:
    """Raises `UserError` if `rule` requires more experts than `expert_counts` (domain name -> count) gives a domain."""
    single_expert_domains = [domain_name for domain_name, expert_count in expert_counts.items() if expert_count < 2]
    if rule.startswith("cms_cmm") and single_expert_domains:
        raise UserError(
            f"{rule} requires at least 2 experts per domain to measure disagreement, "
            f"but {format_name_list(single_expert_domains)} has only one."
        )


@dataclasses.dataclass(frozen=True, eq=False)
class RuleRouter:
    """A `Router` that runs every expert on every image.

    Attributes:
        domains: The domains.
        geometry: The size and channel count of the input images.
        rule: One of `RULES`.
        spare_weight: The weight of the disagreement on padding outputs, in `scores.split_disagreement`.
    """

    domains: tuple[Domain, ...]
    geometry: Geometry
    rule: str
    spare_weight: float = 1.0

    def _score_domain(self, domain: Domain, probabilities: np.ndarray) -> np.ndarray:
        if self.rule == "fusion":
            return scores.fusion(probabilities, domain.weights)
        if self.rule == "votes":  # Vote counts often tie. The second term is below 1, so it only breaks ties.
            return scores.most_votes(probabilities) + scores.fusion(probabilities, domain.weights) / 2
        return -scores.split_disagreement(probabilities, domain.weights, len(domain.classes), self.spare_weight)

    def run_all_experts(self, images: ArrayOrLazy) -> list[np.ndarray]:
        """Returns each domain's [num_experts, N, num_outputs] probabilities for [N, H, W, C] uint8 images."""
        return [run_experts(domain.experts, images) for domain in self.domains]

    def select_routes(self, expert_probabilities: Sequence[np.ndarray]) -> Routes:
        """Applies the rule to the result of `run_all_experts`."""
        domain_scores = np.stack(list(map(self._score_domain, self.domains, expert_probabilities)), 1)
        domain_indices = domain_scores.argmax(1)
        fused_probabilities = [
            domain.fuse_probabilities(probabilities)
            for domain, probabilities in zip(self.domains, expert_probabilities)
        ]
        matrix_indices = domain_indices, np.arange(len(domain_indices))
        labels = np.stack([probabilities.argmax(1) for probabilities in fused_probabilities])
        confidence = np.stack([probabilities.max(1) for probabilities in fused_probabilities])
        return Routes(domain_indices, labels[matrix_indices], confidence[matrix_indices], domain_scores)

    def __call__(self, images: ArrayOrLazy) -> Routes:
        """Routes [N, H, W, C] uint8 images."""
        return self.select_routes(self.run_all_experts(images))


def fit_rule(domains: Sequence[Domain], geometry: Geometry, rule: str, val: Sequence[Dataset]) -> RuleRouter:
    """Creates a `RuleRouter`.

    Args:
        domains: The domains.
        geometry: The size and channel count of the input images.
        rule: One of `RULES`.
        val: One validation dataset per domain. Only "cms_cmm_opt" reads them, to choose the `spare_weight` with the
            highest domain accuracy, averaged over domains.

    Returns:
        The router.
    """
    validate_choice("rule", rule, RULES)
    validate_rule(rule, {domain.name: len(domain.experts) for domain in domains})
    router = RuleRouter(tuple(domains), geometry, rule)
    if rule != "cms_cmm_opt":
        return router
    validation_probabilities = [router.run_all_experts(dataset.images) for dataset in val]

    def compute_domain_accuracy(candidate: RuleRouter) -> float:
        domain_routes = map(candidate.select_routes, validation_probabilities)
        return float(np.mean([np.mean(routes.domains == index) for index, routes in enumerate(domain_routes)]))

    candidates = (dataclasses.replace(router, spare_weight=weight) for weight in _SPARE_WEIGHT_GRID)
    return max(candidates, key=compute_domain_accuracy)
