"""Random access to TFRecord files without TensorFlow."""

import os
from collections.abc import Iterable
from pathlib import Path

from kd_jax.errors import UserError

# A record is a little-endian uint64 length, its checksum, the payload, and the payload's checksum.
_LENGTH_BYTES, _CHECKSUM_BYTES = 8, 4


class TfRecordReader:
    """The payloads of the records in a sequence of uncompressed files. Checksums are not verified."""

    def __init__(self, paths: Iterable[Path]) -> None:
        self._records: list[tuple[Path, int, int]] = []
        for path in paths:
            with path.open("rb") as file:
                file_size = path.stat().st_size
                while header := file.read(_LENGTH_BYTES + _CHECKSUM_BYTES):
                    payload_length = int.from_bytes(header[:_LENGTH_BYTES], "little")
                    if file.tell() + payload_length + _CHECKSUM_BYTES > file_size:
                        raise UserError(
                            f"{path} is corrupt: a record at byte {file.tell()} has length {payload_length}."
                        )
                    self._records.append((path, file.tell(), payload_length))
                    file.seek(payload_length + _CHECKSUM_BYTES, os.SEEK_CUR)

    def __len__(self) -> int:
        return len(self._records)

    def __getitem__(self, index: int) -> bytes:
        path, offset, payload_length = self._records[index]
        with path.open("rb") as file:
            file.seek(offset)
            return file.read(payload_length)
