"""Recognizing split names in directory names, file names and table cells."""

import re

from kd_jax.data.sources.options import DEFAULT_OPTIONS, SourceOptions

SPLIT_NAMES = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "dev"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
}
_SPLIT_WORDS = SPLIT_NAMES | {"trainval": "train"} | dict.fromkeys(("eval", "evaluation", "holdout"), "test")


def split_words(name: str) -> list[str]:
    """Returns the lowercase words of a snake_case, camelCase or spaced name. Digits are separators."""
    return [word.lower() for word in re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+", name)]


def parse_split_name(name: str, options: SourceOptions = DEFAULT_OPTIONS) -> str | None:
    """Returns the split that a name such as "valid", "seg_train" or "TestSet" refers to, or None if not exactly one."""
    if mapped_split := options.get_mapped_split(name):
        return mapped_split
    words = (re.sub(r"(set|data|images)$", "", word) for word in split_words(name))
    splits = {_SPLIT_WORDS[word] for word in words if word in _SPLIT_WORDS}
    return splits.pop() if len(splits) == 1 else None
