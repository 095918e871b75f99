"""The entry point: logging, exit codes and one-line error messages."""

import contextlib
import logging
import os
import sys
from collections.abc import Iterator, Sequence

from kd_jax.cli.parser import parse_arguments
from kd_jax.errors import UserError, is_out_of_memory_error, summarize_error

_RESUMABLE_COMMANDS = ("run", "sweep", "search")


@contextlib.contextmanager
def _log_to_stderr() -> Iterator[None]:
    """Writes kd_jax's log records to stderr. The handler flushes after each record, also if stderr is a file."""
    logger, handler = logging.getLogger("kd_jax"), logging.StreamHandler()
    previous_level, previous_propagate = logger.level, logger.propagate
    logger.setLevel(logging.INFO)
    logger.addHandler(handler)
    logger.propagate = False
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(previous_level)
        logger.propagate = previous_propagate


def _print_error(message: str) -> None:
    print("kd-jax:", *message.splitlines(), file=sys.stderr)


def main(argv: Sequence[str] | None = None) -> int:
    """Runs a command.

    Args:
        argv: The arguments after the program name. The default is `sys.argv[1:]`.

    Returns:
        The exit code: 0 on success, 1 for an I/O or out-of-memory error, 2 for invalid input, 130 if interrupted.
    """
    command = ""
    try:
        command, command_function, arguments = parse_arguments(sys.argv[1:] if argv is None else argv)
        with _log_to_stderr():
            command_function(**arguments)
        sys.stdout.flush()
        return 0
    except BrokenPipeError:  # The reader, such as `head`, closed the pipe. Python flushes stdout again at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0
    except (UserError, OSError) as error:
        _print_error(str(error))
        return 1 if isinstance(error, OSError) else 2
    except KeyboardInterrupt as interrupt:
        hint = " The same command resumes." if command in _RESUMABLE_COMMANDS else ""
        _print_error((str(interrupt) or "Interrupted.") + hint)
        return 130
    except Exception as error:
        if not is_out_of_memory_error(error):
            raise
        _print_error(f"Out of memory: {summarize_error(error) or 'a host allocation failed.'}")
        return 1
