"""Files of a Hugging Face repository, on the hub or in a local directory."""

import re
from pathlib import Path

from kd_jax.errors import UserError


class HubError(UserError):
    """The Hugging Face hub cannot be reached, or it rejected the request."""


def is_hub_name(source: str | Path) -> bool:
    """Returns whether `source` has the form OWNER/NAME or OWNER/NAME@REVISION, and is not an existing path."""
    return re.fullmatch(r"\w[\w.-]*/[\w.-]+(@[\w./-]+)?", str(source)) is not None and not Path(source).exists()


def find_file(source: str | Path, filename: str) -> Path | None:
    """Returns the local path of a repository's file, or None if the repository has no such file.

    Args:
        source: A directory, or a hub name. A file in the hub's cache is used without a request.
        filename: The file's path in the repository.
    """
    if not is_hub_name(source):
        path = Path(source).expanduser() / filename
        return path if path.is_file() else None

    import huggingface_hub  # Slow to import.
    from huggingface_hub.errors import RemoteEntryNotFoundError

    repository, _, revision = str(source).partition("@")
    cached_path = huggingface_hub.try_to_load_from_cache(repository, filename, revision=revision or None)
    if cached_path is not None:
        # The cache also records that a file does not exist, with a sentinel in place of the path.
        return Path(cached_path) if isinstance(cached_path, str) else None
    try:
        return Path(huggingface_hub.hf_hub_download(repository, filename, revision=revision or None))
    except RemoteEntryNotFoundError:
        return None
    except Exception as error:  # `huggingface_hub` raises errors of many types.
        raise HubError(
            f"{source} is not an existing path, and downloading its {filename} from the Hugging Face hub failed "
            f"({type(error).__name__}). Check the spelling of the path or the hub name. Without network access, "
            "specify a directory with the repository's files, an .onnx file or a saved model instead, or copy the hub "
            "cache (HF_HOME) from another machine."
        ) from error
