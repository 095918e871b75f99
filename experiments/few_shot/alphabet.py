"""Classifies each held-out Omniglot alphabet with one support image per character, as `predict --support` does.

python experiments/few_shot/alphabet.py MODEL data/omniglot
"""

import shutil
import sys
import tempfile
from pathlib import Path

import numpy as np

from kd_jax import data, inference


def evaluate_alphabet(model, alphabet_directory):
    """Returns the number of characters in `alphabet_directory`, and the one-shot accuracy on them."""
    paths_by_character = {
        character.name: data.find_images(character) for character in sorted(alphabet_directory.iterdir())
    }
    with tempfile.TemporaryDirectory() as support_directory:
        for character_name, (support_path, *_) in paths_by_character.items():
            Path(support_directory, character_name).mkdir()
            shutil.copy(support_path, Path(support_directory, character_name))
        prediction_rows = inference.predict(
            model,
            [path for _, *query_paths in paths_by_character.values() for path in query_paths],
            support=support_directory,
        )
        return len(paths_by_character), np.mean(
            [Path(row["path"]).parent.name == row["label"] for row in prediction_rows]
        )


if __name__ == "__main__":
    model, source_directory = sys.argv[1:]
    classes = data.open_source(source_directory).classes
    test_alphabets, train_alphabets = (
        {name.partition("/")[0] for name in data.choose_classes(classes, [f"vinyals_{split}"])}
        for split in ("test", "train")
    )
    alphabet_scores = {
        name: evaluate_alphabet(model, Path(source_directory, "images_evaluation", name))
        for name in sorted(test_alphabets - train_alphabets)
    }
    for name, (character_count, accuracy) in alphabet_scores.items():
        print(f"{name}, {character_count} characters: {accuracy:.1%}")
    print(f"Mean: {np.mean([accuracy for _, accuracy in alphabet_scores.values()]):.1%}")
