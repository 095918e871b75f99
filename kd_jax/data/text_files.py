"""Reading users' text files."""

from pathlib import Path

from kd_jax.errors import UserError


def read_text(path: Path) -> str:
    """Returns the content of a UTF-8 file, without its byte order mark."""
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise UserError(f"{path} is not UTF-8 text. Convert it to UTF-8.") from error
