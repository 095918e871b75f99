"""The report tables and plots of routing."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from kd_jax import route
from kd_jax.report.plots import create_figure_spec
from kd_jax.route.profiling import GateCandidate

_HISTOGRAM_BINS = 25
# Larger plots take several seconds to render. A larger confusion matrix becomes a table.
_MAX_HISTOGRAMS, _MAX_PLOTTED_MATRIX_SIZE = 6, 10


def create_gate_table(candidates: Sequence[GateCandidate]) -> dict[str, Any]:
    """Returns the table of each candidate's validation score, size and measured speed. The first is selected."""
    rows = []
    for index, (method, router, val_splits, validation_cdcl) in enumerate(candidates):
        costs = route.profile_router(router, val_splits)
        latency_seconds = route.measure_router_latency(router, next(iter(val_splits.values())))
        rows.append(
            [
                method if index else f"{method} (chosen)",
                f"{validation_cdcl:.1%}",
                f"{costs['weights_megabytes']:.2f} MB",
                f"{latency_seconds * 1e3:.1f} ms",
                f"{costs['thousand_images_seconds']:.2f} s",
            ]
        )
    header = ["Method", "Validation CDCL", "Size", "Latency, one image", "Time for 1,000 images"]
    return create_figure_spec("table", "Gates: accuracy, size and speed", header=header, rows=rows)


def _create_metrics_table(assessment: route.Assessment) -> dict[str, Any]:
    metric_names = ["cdcl", "cdwl", "wdcl", "wdwl", "cd", "wd", "oracle_cdcl"]
    rows = [
        [domain_name, *(f"{domain_metrics[metric_name]:.1%}" for metric_name in metric_names)]
        for domain_name, domain_metrics in assessment.by_domain.items()
    ]
    title = "By domain: correct (CD) or wrong (WD) domain, with correct (CL) or wrong (WL) label"
    return create_figure_spec("table", title, header=["", *map(str.upper, metric_names)], rows=rows)


def _create_confusion_matrix(assessment: route.Assessment) -> dict[str, Any]:
    domain_names, title = list(assessment.routes), "Domain confusion matrix (%)"
    confusion_matrix = [
        np.bincount(routes.domains[routes.domains != route.REJECTED], minlength=len(domain_names)) / len(routes.domains)
        for routes in assessment.routes.values()
    ]
    if len(domain_names) <= _MAX_PLOTTED_MATRIX_SIZE:
        return create_figure_spec("matrix", title, labels=domain_names, values=confusion_matrix)
    rows = [
        [domain_name, *(f"{100 * fraction:.0f}" for fraction in row)]
        for domain_name, row in zip(domain_names, confusion_matrix)
    ]
    return create_figure_spec("table", title, header=["True domain", *domain_names], rows=rows)


def _create_score_histograms(assessment: route.Assessment) -> dict[str, Any]:
    domain_names, routes, panels = list(assessment.routes), assessment.routes, []
    for domain_name in sorted(domain_names, key=lambda domain_name: assessment.by_domain[domain_name]["cd"])[
        :_MAX_HISTOGRAMS
    ]:
        domain_index = domain_names.index(domain_name)
        in_domain_scores = routes[domain_name].scores[:, domain_index]
        out_of_domain_scores = np.concatenate(
            [
                domain_routes.scores[:, domain_index]
                for other_name, domain_routes in routes.items()
                if other_name != domain_name
            ]
        )
        bin_edges = np.histogram_bin_edges(np.concatenate([in_domain_scores, out_of_domain_scores]), _HISTOGRAM_BINS)
        series = {
            title: {"x": bin_edges[1:], "y": np.histogram(scores, bin_edges)[0] / len(scores)}
            for title, scores in (("in-domain", in_domain_scores), ("out-of-domain", out_of_domain_scores))
        }
        panels.append({"title": domain_name, "x_label": "score", "series": series})
    title = "Histograms of the scores of the domains with the lowest CD (fraction of images; the highest is selected)"
    return create_figure_spec("lines", title, panels=panels)


def create_router_figures(assessment: route.Assessment) -> list[dict[str, Any]]:
    """Returns the per-domain metrics table, the domain confusion matrix and the histograms of domain scores."""
    return [
        _create_metrics_table(assessment),
        _create_confusion_matrix(assessment),
        _create_score_histograms(assessment),
    ]
