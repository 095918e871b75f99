"""Deciding from the training images whether to flip them, and whether to balance their classes."""

import dataclasses
import logging
from typing import NamedTuple

import numpy as np

from kd_jax import data
from kd_jax.data.balancing import BalanceMode, should_balance
from kd_jax.data.flip_detection import decide_flip
from kd_jax.errors import get_option
from kd_jax.recipes.settings import AugmentSettings, DataSettings

logger = logging.getLogger(__name__)

_BALANCE_MODES: dict[str, BalanceMode] = {"auto": "auto", "true": True, "false": False}


class TrainingChoices(NamedTuple):
    """The `augment` and `balance` arguments of a training function, and the notes that explain them."""

    augment: data.Augment
    balance: bool
    notes: list[str]


def _log_decision(option: str, is_enabled: bool, subject: str, reason: str) -> str:
    note = f"{option} {'on' if is_enabled else 'off'}{f' for {subject}' if subject else ''}: {reason}."
    logger.info(note)
    return note


def create_augment(settings: AugmentSettings, channels: int) -> data.Augment:
    """Returns the augmentation for source images with `channels` channels, without reading any image."""
    return data.choose_augment(settings.augment, channels, mixup=settings.mixup, cutmix=settings.cutmix)


def choose_training_augment(
    settings: AugmentSettings, split_indices: data.SplitIndices, train: data.Dataset, subject: str = ""
) -> tuple[data.Augment, list[str]]:
    """Returns the augmentation for labelled images. "auto" flips colour images unless that changes their labels.

    Args:
        settings: An augmentation other than "auto" is used as named.
        split_indices: The split indices, whose source determines the channel count.
        train: The decoded training images.
        subject: The model or domain that the note refers to, if a run has several.

    Returns:
        The augmentation, and a note with the flip decision if one was made. The note is also logged.
    """
    augment = create_augment(settings, split_indices.choose_geometry().channels)
    if settings.augment != "auto" or not augment.flip:
        return augment, []
    decision = decide_flip(train)
    note = _log_decision("Horizontal flips are", decision.preserves_label, subject, decision.reason)
    return dataclasses.replace(augment, flip=decision.preserves_label), [note]


def _choose_balance(mode: str, train: data.Dataset, subject: str) -> tuple[bool, list[str]]:
    """Resolves `config.data.balance`. Also returns a note, which it logs, if enabled or `train` is imbalanced."""
    balance_mode = get_option("config.data.balance value", mode.lower(), _BALANCE_MODES)
    is_enabled = should_balance(balance_mode, train.labels, len(train.classes))
    if train.multi_label or not (is_enabled or data.is_imbalanced(train.labels, len(train.classes))):
        return False, []
    class_sizes = np.unique_counts(train.labels).counts
    reason = (
        f"data.balance={mode.lower()}, with {class_sizes.min():,} to {class_sizes.max():,} training images per class"
    )
    return is_enabled, [_log_decision("Class balancing is", is_enabled, subject, reason)]


def make_training_choices(
    settings: DataSettings, split_indices: data.SplitIndices, train: data.Dataset, subject: str = ""
) -> TrainingChoices:
    """Returns a classifier's augmentation and class balancing, with notes that explain them.

    Args:
        settings: The `augment`, `mixup`, `cutmix` and `balance` settings.
        split_indices: The split indices, whose source determines the channel count.
        train: The decoded training images.
        subject: The model or domain that the notes refer to, if a run has several.
    """
    augment, flip_notes = choose_training_augment(settings, split_indices, train, subject)
    balance, balance_notes = _choose_balance(settings.balance, train, subject)
    return TrainingChoices(augment, balance, flip_notes + balance_notes)
