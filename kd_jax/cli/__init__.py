"""The `kd-jax` command."""

from kd_jax.cli.main import main

__all__ = ["main"]
