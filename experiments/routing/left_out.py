"""Leave-one-out: the fraction of each excluded domain's images that is rejected, at a 5% false rejection rate."""

from _domains import METRICS, OVERRIDES_BY_SCALE

from kd_jax.data import parse_domain_specs
from kd_jax.recipes import Sweep


def get_sweep(scale="small"):
    """Returns the sweep that excludes one domain per case. `scale` is "small" or "full"."""
    domains = OVERRIDES_BY_SCALE[scale]["domains"]
    cases = {
        f"without {domain_name}": {
            "domains": [domain_spec for domain_spec in domains if domain_spec != excluded_spec],
            "unseen": [f"unseen={excluded_spec.split('=')[-1]}"],
        }
        for domain_name, excluded_spec in zip(parse_domain_specs(domains), domains)
    }
    return Sweep(
        "router",
        OVERRIDES_BY_SCALE[scale] | {"false_rejection": 0.05},
        cases,
        metrics=("rejected_unseen", "rejected", *METRICS),
    )
