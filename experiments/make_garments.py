"""Copies each clothing photograph that has exactly one of five garment tags into that tag's class directory.

python experiments/make_garments.py data/clothing data/garments
"""

import csv
import shutil
import sys
from pathlib import Path

GARMENTS = {"dress", "jeans", "pants", "shorts", "skirt"}

if __name__ == "__main__":
    source_directory, output_directory = map(Path, sys.argv[1:])
    with (source_directory / "tags.csv").open(newline="") as file:
        for row in csv.DictReader(file):
            if len(garment_tags := GARMENTS & set(row["labels"].split())) == 1:
                (class_directory := output_directory / garment_tags.pop()).mkdir(parents=True, exist_ok=True)
                shutil.copy(source_directory / row["image"], class_directory)
