"""The TFDS builder that stores the entries of the decoded-image cache."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow_datasets as tfds

BlockGenerator = Callable[[], Iterator[np.ndarray]]


class DecodedImages(tfds.core.GeneratorBasedBuilder):
    """Decoded and resized images, in the order of their source.

    A record is a block of images, because TFDS's overhead per record exceeds the cost of a small image. Each shard
    is a separate split, which bounds memory use and stays below the split size at which TFDS needs TensorFlow.
    """

    VERSION = tfds.core.Version("1.0.0")

    def __init__(self, directory: Path, shards: Sequence[BlockGenerator]) -> None:
        self._shards = shards
        super().__init__(data_dir=directory, file_format="array_record")

    def _info(self) -> tfds.core.DatasetInfo:
        pixels = tfds.features.Tensor(shape=(), dtype=np.str_)
        return tfds.core.DatasetInfo(
            builder=self, features=tfds.features.FeaturesDict({"pixels": pixels}), disable_shuffling=True
        )

    def _split_generators(self, _: Any) -> dict[str, Any]:
        return {f"part{index:05}": self._generate_examples(shard) for index, shard in enumerate(self._shards)}

    def _generate_examples(self, shard: BlockGenerator) -> Iterator[tuple[int, dict]]:
        for index, block in enumerate(shard()):
            yield index, {"pixels": block.tobytes()}


def write_shards(directory: Path, shards: Sequence[BlockGenerator]) -> None:
    """Writes a TFDS dataset.

    Args:
        directory: The TFDS data directory.
        shards: One function per split, which yields uint8 arrays. Each array becomes a record.
    """
    download_config = tfds.download.DownloadConfig(try_download_gcs=False)
    tfds.disable_progress_bar()
    with contextlib.redirect_stdout(None):
        DecodedImages(directory, shards).download_and_prepare(download_config=download_config)


def open_shards(directory: Path) -> list[Any]:
    """Returns one random-access sequence of `{"pixels": bytes}` records per shard that `write_shards` wrote."""
    builder = DecodedImages(directory, [])
    return [builder.as_data_source(split) for split in sorted(builder.info.splits)]
