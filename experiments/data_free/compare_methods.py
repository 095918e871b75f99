"""Tunes DAFL and the dual GAN on validation scenes with equal budgets, and compares them with the default.

    python experiments/data_free/compare_methods.py

writes the tuning trials to runs/data_free_tuning, and the table of test scores to runs/data_free_methods.
"""

import functools
from pathlib import Path

from multi_label import SCENES_OVERRIDES

from kd_jax import recipes

STAGE_DIRECTORY = Path("runs/data_free_stages")
# Every student gets the default 2,000 steps. With 500 generator steps, a dual GAN trial takes as long as a DAFL trial.
OVERRIDES = SCENES_OVERRIDES | {"generator.train.steps": 500, "report": False}
# The first weight is that of the method's preset.
ENTROPY_WEIGHTS_BY_METHOD = {"dafl": (2.17, 30.0, 300.0), "dual_gan": (0.5, 30.0, 300.0)}
GENERATOR_LEARNING_RATES = (0.03, 0.01)


def create_trial(method, entropy_weight, learning_rate):
    """Returns the overrides of one tuning trial."""
    return {
        "method": method,
        "generator.weights.entropy": entropy_weight,
        "generator.train.learning_rate": learning_rate,
    }


@functools.cache
def measure_validation_map(method, entropy_weight, learning_rate):
    """Runs one trial, and returns its mAP on the validation scenes."""
    trial = create_trial(method, entropy_weight, learning_rate)
    run_directory = f"runs/data_free_tuning/{method}_{entropy_weight:g}_{learning_rate:g}"
    overrides = OVERRIDES | trial | {"data.source": "data/scenes/tuning.csv"}
    validation_map = recipes.run("data_free", run_directory, overrides, store=STAGE_DIRECTORY)["metrics"]["map"]
    print(f"{trial}: validation mAP {100 * validation_map:.1f}", flush=True)
    return validation_map


def tune_method(method):
    """Chooses the entropy weight and then the generator's learning rate, in four trials. Returns their overrides."""
    entropy_weight = max(
        ENTROPY_WEIGHTS_BY_METHOD[method],
        key=lambda weight: measure_validation_map(method, weight, GENERATOR_LEARNING_RATES[0]),
    )
    learning_rate = max(GENERATOR_LEARNING_RATES, key=functools.partial(measure_validation_map, method, entropy_weight))
    return create_trial(method, entropy_weight, learning_rate)


def main():
    """Runs the trials and the comparison, which reuses the chosen trials' training stages."""
    dafl_overrides, dual_gan_overrides = map(tune_method, ("dafl", "dual_gan"))
    cases = {
        "noise": {"method": "noise"},
        "DAFL, tuned": dafl_overrides,
        "dual GAN, tuned": dual_gan_overrides,
        "dual GAN, tuned, without the feature stream": dual_gan_overrides | {"dual_gan.feature_stream": 0.0},
        "default": {},
    }
    sweep = recipes.Sweep("data_free", OVERRIDES, cases, seeds=(0,), metrics=("map", "teacher_map", "flops_share"))
    recipes.sweep(sweep, "runs/data_free_methods", store=STAGE_DIRECTORY)


if __name__ == "__main__":
    main()
