"""Times the step of each data-free, few-shot and segmentation method, and a supervised step of equal batch size.

    python experiments/benchmarks/methods.py data/fashion-mnist data/omniglot data/clothing

The steps of the distillation methods are in the results of experiments/distillation/methods.py.
"""

import functools
import sys
import tempfile
from pathlib import Path

from kd_jax import meta, recipes

SHORT_RUN_OVERRIDES = {"train.steps": 40, "report": False}


def measure_step_seconds(config, run_directory, overrides):
    """Maps the name of each stage that the run trains to its median step duration in seconds."""
    return recipes.run(config, run_directory, SHORT_RUN_OVERRIDES | overrides)["step_seconds"]


@functools.cache
def measure_supervised_step(output_directory, source, architecture, batch_size, image_size=28):
    """Returns the seconds per supervised step of `architecture` on the first 10 classes of `source`."""
    overrides = {"data.source": source, "data.classes": ":10", "data.size": image_size}
    overrides |= {"model": architecture, "train.batch_size": batch_size}
    return measure_step_seconds("classifier", output_directory / f"{architecture}-{batch_size}", overrides)[
        "classifier"
    ]


def print_row(title, seconds, supervised_seconds):
    """Prints a Markdown row with `seconds` and `supervised_seconds` in milliseconds, and their ratio."""
    print(
        f"| {title} | {seconds * 1e3:.0f} | {supervised_seconds * 1e3:.0f} | {seconds / supervised_seconds:.1f} |",
        flush=True,
    )


def benchmark_data_free(output_directory, source):
    """Prints the step time of each stage of each data-free method, with a teacher trained on `source`."""
    measure_supervised_step(output_directory, source, "small_16", 64)
    common_overrides = {
        "teachers": [output_directory / "small_16-64"],
        "student.model": "small_8",
        "generator.train.steps": 40,
    }
    for method in ("noise", "images", "inversion", "dafl", "dual_gan"):
        overrides = common_overrides | {"method": method, "transfer.source": source if method == "images" else ""}
        for stage, seconds in measure_step_seconds("data_free", output_directory / method, overrides).items():
            print_row(f"{method}: {stage}", seconds, measure_supervised_step(output_directory, source, "small_8", 64))


def benchmark_few_shot(output_directory, source):
    """Prints the step time of each few-shot method on `source`.

    A method without a backbone, such as MAML, is compared with a supervised step of the default backbone.
    """
    for method in meta.HEADS:
        config = recipes.load_config("few_shot", {"data.source": source, "method": method, "episodes": 4})
        batch_size = (
            config.train.batch_size * (config.train.ways or config.ways) * (config.shots + config.train.queries)
        )
        architecture = "small_32_stride_2" if config.model in ("auto", "none") else config.model
        seconds = measure_step_seconds(config, output_directory / method, {})["meta-training"]
        print_row(
            f"{method}, {batch_size} images",
            seconds,
            measure_supervised_step(output_directory, source, architecture, batch_size),
        )


def benchmark_segmentation(output_directory, source):
    """Prints the step time of each segmentation method on `source`. Both compared steps train the backbone."""
    architecture, image_size, task_count = "small_24_stride_4", 112, 8
    common_overrides = {
        "data.source": source,
        "model": architecture,
        "frozen": False,
        "data.size": image_size,
        "episodes": 4,
    }
    for method in meta.SEGMENTERS:
        overrides = common_overrides | {"method": method, "train.batch_size": task_count}
        seconds = measure_step_seconds("few_shot_segmentation", output_directory / method, overrides)["meta-training"]
        print_row(
            method,
            seconds,
            measure_supervised_step(output_directory, f"{source}/tags.csv", architecture, 2 * task_count, image_size),
        )


if __name__ == "__main__":
    print("| Method | Step, ms | Supervised, ms | Ratio |\n|---|---|---|---|")
    with tempfile.TemporaryDirectory() as output_directory:
        for benchmark, source in zip((benchmark_data_free, benchmark_few_shot, benchmark_segmentation), sys.argv[1:]):
            benchmark(Path(output_directory), source)
