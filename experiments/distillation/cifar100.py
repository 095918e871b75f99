"""The ReFilled paper's CIFAR-100 rows, WRN-40-2 to WRN-16-2. Needs a GPU.

The paper trains each of ReFilled's two stages for 200 epochs, and its baselines for 200 in total. The default rows give
the baselines the same 400 epochs as ReFilled. `cifar100.py:paper` adds the paper's shorter baselines.
"""

from kd_jax.recipes import Sweep

EQUAL_BUDGET_ROWS = (("refilled", 400), ("kd", 400), ("alone", 400))
ROWS = {"equal": EQUAL_BUDGET_ROWS, "paper": (*EQUAL_BUDGET_ROWS, ("kd", 200), ("alone", 200))}


def get_sweep(budget="equal"):
    """Returns the CIFAR-100 sweep. `budget` is "equal" or "paper"."""
    return Sweep(
        "cifar100_paper",
        {"data.source": "data/cifar100", "baseline": False, "report": False},
        cases={
            f"{method}, {epochs} epochs": {"method": method, "train.epochs": epochs} for method, epochs in ROWS[budget]
        },
        metrics=("accuracy", "teacher_accuracy"),
    )
