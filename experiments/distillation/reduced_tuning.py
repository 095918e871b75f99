"""Eight trials each for DKD and function matching, on validation images of the reduced CIFAR-100 benchmark."""

from _sizes import BENCHMARK_OVERRIDES, PROTOCOL_SGD

from kd_jax.recipes import Sweep

# The same training images. The validation split keeps the 100 images per class that the teacher was not trained on.
VALIDATION_OVERRIDES = {"data.per_class": 0, "data.validation": 0.96}
# The first variant of each method is its default.
VARIANTS = (
    ("dkd", "dkd(non_target_weight=2)", "dkd(temperature=2)", "dkd(temperature=8)"),
    (
        "function_matching",
        "function_matching+embedding",
        "function_matching+fitnet(blocks=-1, weight=10)",
        "function_matching(temperature=2)",
    ),
)


def get_sweep():
    """Returns the sweep, which has one seed."""
    cases = {}
    for methods in VARIANTS:
        cases[f"{methods[0]}, SGD"] = PROTOCOL_SGD | {"method": methods[0]}
        for learning_rate, trial_methods in ((0.02, methods[:3]), (0.05, methods)):
            cases |= {
                f"{method}, Muon at {learning_rate}": {"method": method, "train.learning_rate": learning_rate}
                for method in trial_methods
            }
    overrides = BENCHMARK_OVERRIDES | VALIDATION_OVERRIDES
    return Sweep("cifar100_fast", overrides, cases, seeds=(0,), metrics=("validation_accuracy",))
