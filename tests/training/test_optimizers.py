import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from kd_jax import data, training
from kd_jax.errors import UserError
from kd_jax.training.optimizers import create_optimizer, create_schedule

SGD_PLAN = training.Plan(12, 4, "sgd", learning_rate=0.1, weight_decay=0.0, schedule="constant", warmup=0.0)
TARGETS = np.linspace(0, 1, 10, dtype="float32")


@dataclasses.dataclass(frozen=True)
class ScalarRegressionTask:
    plan: training.Plan

    def init(self, frozen, key):
        return training.TrainState.create_from_variables({"params": {"weight": jnp.float32(3)}}, self.plan)

    def step(self, state, frozen, batch, key):
        return state.minimize_loss(
            lambda variables: (jnp.mean((variables["params"]["weight"] - batch) ** 2) / 2, {}, {})
        )

    def result(self, state):
        return state.params


def fit_weight(plan, **options):
    batches = data.Batches(TARGETS, plan.batch_size)
    return training.fit(ScalarRegressionTask(plan), None, batches, steps=plan.steps, **options)["weight"]


def compute_reference_weights(
    learning_rates=(0.1,) * 12, momentum=0.9, nesterov=True, weight_decay=0.0, max_gradient_norm=np.inf, batch_size=4
):
    """Returns the weight after each step of PyTorch's SGD."""
    weight, velocity, weights = 3.0, 0.0, []
    for learning_rate, indices in zip(learning_rates, data.Batches(TARGETS, batch_size).get_indices(0, 12)):
        gradient = (
            np.clip(weight - TARGETS[indices].mean(), -max_gradient_norm, max_gradient_norm) + weight_decay * weight
        )
        velocity = momentum * velocity + gradient
        weight -= learning_rate * (gradient + momentum * velocity if nesterov else velocity)
        weights.append(weight)
    return np.array(weights)


@pytest.mark.parametrize(
    ("plan_overrides", "reference_options"),
    [
        ({}, {}),
        ({"nesterov": False}, {"nesterov": False}),
        ({"weight_decay": 0.3, "clip": 0.5}, {"weight_decay": 0.3, "max_gradient_norm": 0.5}),
        ({"milestones": (3, 0.75)}, {"learning_rates": [0.1] * 3 + [0.01] * 6 + [0.001] * 3}),
        ({"schedule": optax.linear_schedule(0.12, 0, 12)}, {"learning_rates": np.arange(12, 0, -1) / 100}),
        ({"optimizer": optax.sgd(0.05)}, {"learning_rates": [0.05] * 12, "momentum": 0}),
        ({"optimizer": optax.sgd}, {"momentum": 0}),
        ({"accumulation_steps": 2}, {"batch_size": 8}),
    ],
)
def test_sgd_options_match_a_numpy_reference(plan_overrides, reference_options):
    assert fit_weight(SGD_PLAN.replace(**plan_overrides)) == pytest.approx(
        compute_reference_weights(**reference_options)[-1], abs=1e-5
    )


@pytest.mark.parametrize("accumulation_steps", [1, 2])
def test_ema_is_the_normalized_exponential_average_of_the_updates(accumulation_steps):
    weights = compute_reference_weights(batch_size=4 * accumulation_steps)
    expected = np.average(weights, weights=0.8 ** np.arange(12)[::-1])
    actual = fit_weight(SGD_PLAN.replace(ema_decay=0.8, accumulation_steps=accumulation_steps), steps_per_call=7)
    assert actual == pytest.approx(expected, abs=1e-5)


def test_optimizer_receives_the_loss_value():
    targets = TARGETS[data.Batches(TARGETS, 4).get_indices(0, 1)[0]]
    loss, gradient = np.mean((3 - targets) ** 2) / 2, 3 - targets.mean()
    assert fit_weight(SGD_PLAN.replace(steps=1, optimizer=optax.polyak_sgd())) == pytest.approx(
        3 - loss / gradient, abs=1e-5
    )


def test_plan_rejects_unsupported_optimizer_object():
    with pytest.raises(UserError, match="got MultiSteps"):
        SGD_PLAN.replace(optimizer=optax.MultiSteps(optax.sgd(0.1), 2))


def test_accumulation_logs_optimizer_updates():
    records = []
    fit_weight(SGD_PLAN.replace(accumulation_steps=2), log=records.append)
    assert [record["step"] for record in records] == list(range(1, 13))


@pytest.mark.parametrize(
    ("plan_overrides", "expected_rates"),
    [
        ({"schedule": "cosine"}, {0: 1, 50: 0.5, 100: 0}),
        ({"schedule": "step"}, {49: 1, 50: 0.1, 69: 0.1, 70: 0.01}),
        ({"warmup": 0.09}, {0: 0.1, 4: 0.5, 9: 1, 99: 1}),
        ({"warmup": 0.1, "milestones": (30, 30, 0.9)}, {29: 1, 30: 0.01, 89: 0.01, 90: 0.001}),
    ],
)
def test_schedule_has_the_expected_rates(plan_overrides, expected_rates):
    schedule = create_schedule(SGD_PLAN.replace(steps=100, learning_rate=1.0, **plan_overrides))
    assert {step: float(schedule(step)) for step in expected_rates} == pytest.approx(expected_rates, abs=1e-6)


def test_label_parameters_matches_exact_layer_names():
    kernel = np.zeros((8, 8))
    params = {"head": {"kernel": kernel, "bias": kernel[0]}, "attention_heads": {"kernel": kernel}}
    expected = {"head": {"kernel": "output", "bias": "vector"}, "attention_heads": {"kernel": "hidden"}}
    assert training.label_parameters(params) == expected


def test_muon_orthogonalizes_only_hidden_kernels():
    gradient = (np.random.default_rng(0).normal(size=(16, 16)) + 5 * np.eye(16)).astype("float32")
    gradients = {"head": gradient, "layer": gradient}
    optimizer = create_optimizer(SGD_PLAN.replace(optimizer="muon"), training.label_parameters(gradients))
    updates, _ = jax.jit(optimizer.update)(gradients, optimizer.init(gradients), gradients)
    assert np.linalg.cond(updates["layer"]) < 2 < np.linalg.cond(gradient)
    np.testing.assert_allclose(updates["head"] / updates["head"].max(), -np.sign(gradient), atol=1e-3)


@pytest.mark.parametrize("optimizer", ["adamw", "muon"])
def test_decoupled_weight_decay_shrinks_kernels_and_not_vectors(optimizer):
    params = {
        parameter_name: np.ones(shape, "float32")
        for parameter_name, shape in {"layer": (8, 8), "head": (8, 8), "bias": 8}.items()
    }
    transformation = create_optimizer(
        SGD_PLAN.replace(optimizer=optimizer, weight_decay=0.5), training.label_parameters(params)
    )
    gradients = jax.tree.map(np.zeros_like, params)
    updates, _ = jax.jit(transformation.update)(gradients, transformation.init(params), params)
    assert {parameter_name: float(update.mean()) for parameter_name, update in updates.items()} == pytest.approx(
        {"layer": -0.05, "head": -0.05, "bias": 0}
    )


@pytest.mark.parametrize(
    ("field_name", "invalid_value"),
    [("steps", 0), ("learning_rate", -1), ("warmup", 1), ("ema_decay", 1), ("milestones", (13,)), ("optimizer", "adm")],
)
def test_plan_error_names_parameter_and_value(field_name, invalid_value):
    with pytest.raises(UserError, match=field_name) as exception_info:
        SGD_PLAN.replace(**{field_name: invalid_value})
    assert str(invalid_value) in str(exception_info.value)
