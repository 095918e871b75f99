"""Weighted ridge regression in closed form, which is differentiable with respect to the features."""

import jax.numpy as jnp
import jax.scipy.linalg
from jax import Array


def solve_ridge(features: Array, targets: Array, example_weights: Array, penalty: float) -> Array:
    """Minimizes sum_i example_weights[i] * |features[i] @ W - targets[i]|² + penalty * |W|².

    Args:
        features: [N, E] inputs. The linear system has min(N, E) equations.
        targets: [N, K] regression targets.
        example_weights: [N] non-negative weights.
        penalty: The positive weight of the squared Frobenius norm.

    Returns:
        The [E, K] matrix W.
    """

    def solve_regularized(gram_matrix: Array, right_hand_side: Array) -> Array:
        return jax.scipy.linalg.solve(
            gram_matrix + penalty * jnp.eye(len(gram_matrix)), right_hand_side, assume_a="pos"
        )

    row_scales = jnp.sqrt(example_weights)[:, None]
    features, targets = row_scales * features, row_scales * targets
    if len(features) <= features.shape[1]:
        return features.T @ solve_regularized(features @ features.T, targets)
    return solve_regularized(features.T @ features, features.T @ targets)
