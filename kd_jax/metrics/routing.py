"""The six routing metrics, as fractions of the test images."""

import numpy as np


def routing_metrics(
    domains: np.ndarray, labels: np.ndarray, true_domains: np.ndarray, true_labels: np.ndarray
) -> dict[str, float]:
    """Computes how often a router predicts the correct domain and the correct label.

    Args:
        domains: [N] predicted domain indices.
        labels: [N] predicted class indices within the predicted domain.
        true_domains: [N] domain indices, or a scalar.
        true_labels: [N] class indices within the true domain.

    Returns:
        "cdcl", the primary metric, and "cd", "cdwl", "wd", "wdcl" and "wdwl". C and W are correct and wrong; D and L
        are domain and label. WDCL is an equal class index in another domain, and never counts as correct.
    """
    is_correct_domain, is_correct_label = domains == true_domains, labels == true_labels
    masks = {
        "cdcl": is_correct_domain & is_correct_label,
        "cd": is_correct_domain,
        "cdwl": is_correct_domain & ~is_correct_label,
        "wd": ~is_correct_domain,
        "wdcl": ~is_correct_domain & is_correct_label,
        "wdwl": ~is_correct_domain & ~is_correct_label,
    }
    return {metric_name: float(np.mean(mask)) for metric_name, mask in masks.items()}
