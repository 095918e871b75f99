"""Process-wide performance settings, which every command applies."""

import ctypes
import functools
import platform

import jax

from kd_jax.files import get_cache_directory, is_writable_directory

_M_TRIM_THRESHOLD, _M_MMAP_MAX, _M_ARENA_MAX = -1, -4, -8


@functools.cache
def tune_process() -> None:
    """Enables JAX's persistent compilation cache, and makes glibc keep freed memory for reuse.

    Call it before the first compilation. The compilation cache stays disabled if its directory is not writable.
    """
    cache_directory = get_cache_directory("compiled")
    if not jax.config.values["jax_compilation_cache_dir"] and is_writable_directory(cache_directory):
        jax.config.update("jax_compilation_cache_dir", str(cache_directory))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    if platform.libc_ver()[0] == "glibc":
        # XLA frees a step's scratch memory after each step, and glibc returns large blocks to the
        # kernel. The page faults that follow can take as long as the step itself.
        libc = ctypes.CDLL(None)
        for option, option_value in ((_M_MMAP_MAX, 0), (_M_TRIM_THRESHOLD, 2**31 - 1), (_M_ARENA_MAX, 1)):
            libc.mallopt(option, option_value)
