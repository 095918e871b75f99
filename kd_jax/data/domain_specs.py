"""Parsing the `[NAME=]SOURCE[#CLASSES]` syntax of a router's domains."""

import os
import re
from collections.abc import Sequence
from pathlib import Path

from kd_jax.data.source import normalize_name
from kd_jax.errors import UserError

_DOMAIN_SPEC = re.compile(r"(?:([^=/]+)=)?(.*?)(?:#([^#]*))?", re.DOTALL)


def parse_domain_specs(domain_specs: Sequence[str]) -> dict[str, tuple[str, tuple[str, ...]]]:
    """Parses `domain_specs` of the form `[NAME=]SOURCE[#CLASSES]`, where `;` separates class selections.

    Returns:
        The source and the class selections of each domain name. NAME defaults to the source's directory name or stem.
    """
    domains = {}
    for domain_spec in map(str, domain_specs):
        domain_name, source, class_selections = "", domain_spec, ""
        if not os.path.exists(domain_spec) and (match := _DOMAIN_SPEC.fullmatch(domain_spec)):
            domain_name, source, class_selections = match.groups("")
        path = Path(os.path.abspath(source))
        domain_name = normalize_name(domain_name or (path.stem if path.is_file() else path.name))
        if domain_name in domains:
            raise UserError(f"Two domains are named {domain_name!r}. Rename one with NAME=SOURCE.")
        domains[domain_name] = source, tuple(filter(None, class_selections.split(";")))
    return domains
