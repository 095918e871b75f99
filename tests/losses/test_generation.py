import functools

import jax
import numpy as np
import pytest

from kd_jax import losses

LOGITS = np.log(np.array([[3.0, 1 / 3], [4.0, 1.0]]))  # Sigmoids of 0.75, 0.25, 0.8 and 0.5.


@pytest.mark.parametrize(
    ("loss_fn", "inputs", "settings", "expected"),
    [
        (losses.one_hot_loss, LOGITS, {}, -np.log([0.75, 0.75, 0.8, 0.5]).mean()),
        (losses.one_hot_loss, LOGITS, {"multi_label": False}, -np.log([0.9, 0.8]).mean()),
        (losses.discrete_loss, LOGITS, {}, 0.575),
        (losses.entropy_loss, LOGITS, {}, 0.775 * np.log(0.775) + 0.375 * np.log(0.375)),
        (losses.entropy_loss, LOGITS, {"multi_label": False}, 0.85 * np.log(0.85) + 0.15 * np.log(0.15)),
        (losses.activation_loss, [[1.0, -3.0]], {}, -2),
        (losses.statistics_loss, [[1.0], [9.0]], {"mean": 3.0, "variance": 4.0}, 2**0.5),
        # The nearest-neighbour distances are 1, 1 and 4.
        (losses.spread_loss, [[0.0], [1.0], [5.0]], {}, -np.log(4) / 3),
    ],
)
def test_loss_matches_closed_form(loss_fn, inputs, settings, expected):
    assert jax.jit(functools.partial(loss_fn, **settings))(np.array(inputs)) == pytest.approx(expected, rel=1e-5)


def test_spread_loss_is_finite_for_identical_examples():
    loss_value, gradient = jax.jit(jax.value_and_grad(losses.spread_loss))(np.ones((3, 2, 2, 1)))
    assert np.isfinite(loss_value)
    assert np.isfinite(gradient).all()


@pytest.mark.parametrize("multi_label", [False, True])
def test_loss_is_finite_for_class_with_zero_probability(multi_label):
    logits = np.array([[200.0, -200.0]] * 3)
    for loss_fn in (losses.entropy_loss, losses.one_hot_loss):
        loss_value, gradient = jax.jit(jax.value_and_grad(functools.partial(loss_fn, multi_label=multi_label)))(logits)
        assert np.isfinite(loss_value)
        assert np.isfinite(gradient).all()


def test_adversarial_loss_is_negative_kl_if_predictions_agree():
    loss_value, gradient = jax.jit(jax.value_and_grad(losses.adversarial_loss))(
        np.log([[0.6, 0.4]]), np.log([[0.9, 0.1]])
    )
    assert loss_value == pytest.approx(-(0.9 * np.log(0.9 / 0.6) + 0.1 * np.log(0.1 / 0.4)), rel=1e-5)
    np.testing.assert_allclose(gradient, [[0.3, -0.3]], rtol=1e-5)


def test_adversarial_loss_is_zero_if_predictions_disagree():
    assert jax.jit(losses.adversarial_loss)(np.log([[0.4, 0.6]]), np.log([[0.9, 0.1]])) == 0
