"""Saving and loading routers. Each network, and each domain's feature statistics, has its own subdirectory."""

import hashlib
import re
from pathlib import Path
from typing import Any

import numpy as np

from kd_jax import zoo
from kd_jax.data import Geometry
from kd_jax.errors import validate_choice
from kd_jax.route.domain import Domain
from kd_jax.route.feature_domain import FeatureDomain
from kd_jax.route.feature_router import FeatureRouter
from kd_jax.route.gate import MIN_PROBABILITY_RATIO, GateRouter
from kd_jax.route.gaussians import ClassStatistics
from kd_jax.route.router import Router
from kd_jax.route.rules import RULES, RuleRouter
from kd_jax.zoo import serialization

_STATISTICS_KIND = "domain_statistics"


def _get_domain_directory(parent_directory: Path, domain_name: str) -> Path:
    """Returns a path that depends on the domain's name, so adding or removing another domain does not change it."""
    is_safe_filename = re.fullmatch(r"\w[\w.-]{0,63}", domain_name)
    return parent_directory / (
        domain_name if is_safe_filename else hashlib.sha256(domain_name.encode()).hexdigest()[:16]
    )


def _save_experts(domain: Domain, model_directory: Path) -> dict[str, Any]:
    """Saves a domain's experts, and returns its entry of "domains" in model.json."""
    for index, expert in enumerate(domain.experts):
        zoo.save(expert, _get_domain_directory(model_directory / "experts", domain.name) / str(index))
    return {"name": domain.name, "weights": domain.weights}


def _load_experts(model_directory: Path, domain_metadata: dict[str, Any]) -> Domain:
    domain_directory = _get_domain_directory(model_directory / "experts", domain_metadata["name"])
    experts = tuple(zoo.load(domain_directory / str(index)) for index in range(len(domain_metadata["weights"])))
    return Domain(domain_metadata["name"], experts, np.array(domain_metadata["weights"], np.float32))


def _save_feature_domain(domain: FeatureDomain, model_directory: Path) -> dict[str, Any]:
    """Saves a domain's statistics and any experts, and returns its entry of "domains" in model.json."""
    serialization.write_artifact(
        _get_domain_directory(model_directory / "gate", domain.name),
        _STATISTICS_KIND,
        {"classes": domain.classes, "head_temperature": domain.head_temperature},
        {"embedding": domain.embedding_statistics._asdict(), "low_level": domain.low_level_statistics._asdict()},
    )
    return _save_experts(domain.ensemble, model_directory) if domain.ensemble else {"name": domain.name, "weights": []}


def _load_feature_domain(model_directory: Path, domain_metadata: dict[str, Any]) -> FeatureDomain:
    domain_directory = _get_domain_directory(model_directory / "gate", domain_metadata["name"])
    metadata, arrays = serialization.read_artifact(domain_directory, _STATISTICS_KIND)
    if (class_count := len(metadata["classes"])) != (mean_count := len(arrays["embedding"]["means"])):
        raise ValueError(
            f"the domain {domain_metadata['name']} has {class_count} classes, but {mean_count} class means"
        )
    return FeatureDomain(
        domain_metadata["name"],
        tuple(map(str, metadata["classes"])),
        ClassStatistics(**arrays["embedding"]),
        ClassStatistics(**arrays["low_level"]),
        float(metadata["head_temperature"]),
        _load_experts(model_directory, domain_metadata) if domain_metadata["weights"] else None,
    )


def save(router: Router, directory: str | Path) -> None:
    """Saves a `FeatureRouter`, `GateRouter` or `RuleRouter` to `directory`, atomically replacing any model in it."""
    with serialization.replace_model_directory(directory) as temporary_directory:
        domain_metadata = [
            _save_experts(domain, temporary_directory)
            if isinstance(domain, Domain)
            else _save_feature_domain(domain, temporary_directory)
            for domain in router.domains
        ]
        metadata: dict[str, Any] = {
            "domains": domain_metadata,
            "geometry": serialization.serialize_geometry(router.geometry),
        }
        arrays: dict[str, Any] = {}
        if isinstance(router, FeatureRouter):
            zoo.save(router.backbone, temporary_directory / "backbone")
            metadata |= {"method": "features", "temperature": router.temperature}
            if router.thresholds is not None:
                arrays = {"thresholds": router.thresholds}
        elif isinstance(router, GateRouter):
            zoo.save(router.gate, temporary_directory / "gate")
            metadata |= {
                "method": "gate",
                "expert_power": router.expert_power,
                "candidate_share": router.candidate_share,
            }
            if router.thresholds is not None:
                arrays = {"memory": router.reference_embeddings, "thresholds": router.thresholds}
        elif isinstance(router, RuleRouter):
            metadata |= {"method": router.rule, "spare_weight": router.spare_weight}
        format_version = serialization.choose_format_version(router.geometry)
        serialization.write_artifact(temporary_directory, "router", metadata, arrays, format_version=format_version)


def load(path: str | Path) -> Router:
    """Loads the router in the model directory or run directory `path`."""
    metadata, arrays = serialization.read_artifact(path, "router")
    model_directory = serialization.find_model_directory(path)
    with serialization.translate_load_errors(model_directory):
        validate_choice("routing method", metadata["method"], ("features", "gate", *RULES))
        if metadata["method"] == "features":
            return FeatureRouter(
                tuple(
                    _load_feature_domain(model_directory, domain_metadata) for domain_metadata in metadata["domains"]
                ),
                zoo.load(model_directory / "backbone"),
                float(metadata["temperature"]),
                arrays.get("thresholds"),
            )
        domains = tuple(_load_experts(model_directory, domain_metadata) for domain_metadata in metadata["domains"])
        if metadata["method"] == "gate":
            return GateRouter(
                domains,
                zoo.load(model_directory / "gate"),
                expert_power=float(metadata["expert_power"]),
                reference_embeddings=arrays["memory"] if arrays else None,
                thresholds=arrays["thresholds"] if arrays else None,
                candidate_share=float(metadata.get("candidate_share", MIN_PROBABILITY_RATIO)),
            )
        return RuleRouter(
            domains, Geometry(**metadata["geometry"]), metadata["method"], float(metadata["spare_weight"])
        )
