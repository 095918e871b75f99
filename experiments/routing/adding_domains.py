"""The time to add a second and a twentieth domain to the default router. Run make_samples.py first.

    python experiments/routing/adding_domains.py data/samples/photos.npz

Each timed command is a new process whose stage cache contains all domains except the new one. Domains are small, so
that the fixed cost of each existing domain is a large part of the time.
"""

import subprocess
import sys
import time
from pathlib import Path

import numpy as np

RUN_DIRECTORY = Path("runs/adding_domains")
CLASSES_PER_DOMAIN, TRAINING_IMAGES_PER_CLASS, TEST_IMAGES_PER_CLASS = 2, 15, 5


def write_domain(archive, domain_index):
    """Writes one domain's images from the arrays of `archive` to their own .npz file, and returns its path."""
    arrays, path = {}, RUN_DIRECTORY / f"domain_{domain_index:02}.npz"
    labels = range(CLASSES_PER_DOMAIN * domain_index, CLASSES_PER_DOMAIN * (domain_index + 1))
    for split, class_size in (("train", TRAINING_IMAGES_PER_CLASS), ("test", TEST_IMAGES_PER_CLASS)):
        indices = np.concatenate([np.flatnonzero(archive[f"{split}_labels"] == label)[:class_size] for label in labels])
        arrays |= {array_name: archive[array_name][indices] for array_name in (f"{split}_images", f"{split}_labels")}
    np.savez(path, **arrays)
    return str(path)


def time_run(domain_paths):
    """Runs the router recipe on `domain_paths` in a new process, and returns its wall time in seconds."""
    options = ["--config.method=features", "--config.experts=", "--config.data.validation=0.2"]
    command = [sys.executable, "-m", "kd_jax", "run", "router", f"--config.domains={','.join(domain_paths)}", *options]
    start_time = time.perf_counter()
    subprocess.run([*command, "--workdir", RUN_DIRECTORY / "run"], check=True, capture_output=True)
    return time.perf_counter() - start_time


def read_domain_files():
    """Returns path -> bytes for the files of the saved router's domains."""
    return {path: path.read_bytes() for path in (RUN_DIRECTORY / "run/model/gate").rglob("model.*")}


def main(source):
    """Prints both times, and whether the twentieth domain changed the files of the other domains."""
    RUN_DIRECTORY.mkdir(parents=True)
    archive = dict(np.load(source))
    domain_paths = [write_domain(archive, index) for index in range(21)]
    time_run(domain_paths[:19])
    original_files = read_domain_files()
    twentieth_domain_seconds = time_run(domain_paths[:20])
    is_unchanged = original_files.items() <= read_domain_files().items()
    second_domain_seconds = time_run([domain_paths[0], domain_paths[20]])
    print(f"Second domain: {second_domain_seconds:.1f} s. Twentieth: {twentieth_domain_seconds:.1f} s.")
    print(f"The {len(original_files)} files of the other domains are bit-identical: {is_unchanged}.")


if __name__ == "__main__":
    main(sys.argv[1])
