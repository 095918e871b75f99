"""Constants that several packages share."""

IGNORE_INDEX = 255
"""The mask value of pixels that segmentation losses and metrics exclude."""
