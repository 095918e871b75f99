"""Composes multi-label scenes from MNIST and Fashion-MNIST: two to four items in a 32x32 image.

    python experiments/make_scenes.py MNIST FASHION_MNIST OUTPUT

It writes OUTPUT/scenes.csv with 20 labels, and OUTPUT/tuning.csv, with separate validation scenes. Test
scenes contain only test images.
"""

import csv
import sys
from pathlib import Path

import numpy as np
from PIL import Image

from kd_jax import data

FASHION_CLASSES = ("t-shirt", "trouser", "pullover", "dress", "coat", "sandal", "shirt", "sneaker", "bag", "boot")
LABEL_NAMES = [f"digit{digit}" for digit in range(10)] + list(FASHION_CLASSES)
ITEM_SIZE = 16


def compose_scene(rng, images, labels):
    """Returns an image with randomly sampled items in different quadrants, and their labels joined by ";"."""
    scene_image = np.zeros((2 * ITEM_SIZE, 2 * ITEM_SIZE), np.uint8)
    indices = rng.integers(len(images), size=rng.integers(2, 5))
    for index, quadrant in zip(indices, rng.permutation(4)):
        top, left = np.clip(np.array(divmod(quadrant, 2)) * ITEM_SIZE + rng.integers(-2, 3, 2), 0, ITEM_SIZE)
        region = scene_image[top : top + ITEM_SIZE, left : left + ITEM_SIZE]
        np.maximum(region, images[index, ..., 0], out=region)
    return scene_image, ";".join(sorted({LABEL_NAMES[label] for label in labels[indices]}))


def main(mnist_source, fashion_source, output_path):
    """Composes scenes from `mnist_source` and `fashion_source`, and writes them to the directory `output_path`."""
    output_directory, rng = Path(output_path), np.random.default_rng(0)
    (output_directory / "images").mkdir(parents=True, exist_ok=True)
    mnist_splits, fashion_splits = (data.load(source, side=ITEM_SIZE) for source in (mnist_source, fashion_source))
    rows_by_filename = {"scenes.csv": [], "tuning.csv": []}
    split_specs = [("train", 20_000, "scenes.csv"), ("val", 2_000, "tuning.csv"), ("test", 3_000, "scenes.csv")]
    for (split, scene_count, filename), mnist_split, fashion_split in zip(split_specs, mnist_splits, fashion_splits):
        images = np.concatenate([mnist_split.images, fashion_split.images])
        labels = np.concatenate([mnist_split.labels, fashion_split.labels + 10])
        for index in range(scene_count):
            scene_image, label_text = compose_scene(rng, images, labels)
            Image.fromarray(scene_image).save(output_directory / f"images/{split}{index:05}.png")
            rows_by_filename[filename].append([f"images/{split}{index:05}.png", label_text, split])
    for csv_filename, csv_rows in rows_by_filename.items():
        with (output_directory / csv_filename).open("w", newline="") as file:
            csv.writer(file).writerows([["image", "labels", "split"], *csv_rows])


if __name__ == "__main__":
    main(*sys.argv[1:])
