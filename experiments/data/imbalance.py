"""Runs the `classifier` recipe on ten CIFAR-100 classes of 120 to 2 images, with and without class balancing."""

import argparse
import shutil
from pathlib import Path

import numpy as np

from kd_jax import recipes

CLASS_SIZES = (120, 80, 40, 20, 15, 10, 6, 4, 3, 2)
SEEDS = (0, 1, 2)
OUTPUT_DIRECTORY = Path("runs/imbalance")


def write_subset(source: Path, destination: Path, seed: int) -> None:
    """Copies `CLASS_SIZES` training images, which `seed` selects, and all test images of ten fixed classes."""
    all_classes = sorted(path.name for path in (source / "train").iterdir())
    # The balancing method was chosen on the first ten classes of this permutation.
    selected_classes = [all_classes[index] for index in np.random.default_rng(0).permutation(len(all_classes))[10:20]]
    rng = np.random.default_rng(seed)
    for class_name, image_count in zip(selected_classes, CLASS_SIZES):
        shutil.copytree(source / "test" / class_name, destination / "test" / class_name, dirs_exist_ok=True)
        (class_directory := destination / "train" / class_name).mkdir(parents=True, exist_ok=True)
        paths = sorted((source / "train" / class_name).iterdir())
        for index in rng.permutation(len(paths))[:image_count]:
            shutil.copyfile(paths[index], class_directory / paths[index].name)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--source", type=Path, default=Path("data/cifar100"), help="{train,test}/CLASS/IMAGE")
    source = parser.parse_args().source
    accuracies_by_balance: dict[str, list[float]] = {"false": [], "auto": []}
    for seed in SEEDS:
        subset_directory = OUTPUT_DIRECTORY / f"images-{seed}"
        write_subset(source, subset_directory, seed)
        for balance, accuracies in accuracies_by_balance.items():
            overrides = {"data.source": str(subset_directory), "data.augment": "photo", "data.balance": balance}
            run_directory = OUTPUT_DIRECTORY / f"balance-{balance}-{seed}"
            run_results = recipes.run("classifier", run_directory, overrides | {"seed": seed, "report": False})
            accuracies.append(100 * run_results["metrics"]["balanced_accuracy"])
            print(f"seed={seed} balance={balance}: {accuracies[-1]:.1f}", flush=True)
    accuracies_by_title = {f"balance={balance}": accuracies for balance, accuracies in accuracies_by_balance.items()}
    for title, seed_values in (
        accuracies_by_title | {"difference": np.subtract(accuracies_by_balance["auto"], accuracies_by_balance["false"])}
    ).items():
        print(f"{title}: {np.mean(seed_values):.1f}, standard deviation {np.std(seed_values, ddof=1):.1f}")


if __name__ == "__main__":
    main()
