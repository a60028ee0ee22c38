"""The threads and devices that the process may use, and its cache directory."""

import math
import os
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import jax
import proclimits
from platformdirs import user_cache_path
from threadpoolctl import threadpool_info, threadpool_limits

from _storm_common.errors import InputError

_MAX_DEFAULT_THREAD_COUNT = 8  # Above this, memory bandwidth limits passes over the cells.


def get_thread_count() -> int:
    """Return STORM_JAX_THREADS if it is set, and otherwise the allowed cores, up to eight."""
    setting = os.environ.get("STORM_JAX_THREADS")
    if not setting:
        return min(_MAX_DEFAULT_THREAD_COUNT, count_allowed_cores())
    if not setting.isdecimal() or int(setting) < 1:
        raise InputError(
            "Expected a positive whole number of threads in --threads or STORM_JAX_THREADS; "
            f"got {setting!r}."
        )
    return int(setting)


@contextmanager
def limit_threads(setting: str | None) -> Iterator[None]:
    """Apply one thread limit to our pools, to BLAS, and to XLA if it is not initialised yet."""
    with ExitStack() as stack:
        if setting:
            stack.enter_context(_set_environment_variable("STORM_JAX_THREADS", setting))
        limit = get_thread_count() if os.environ.get("STORM_JAX_THREADS") else count_allowed_cores()
        xla_limit = os.environ.get("PJRT_NPROC", str(limit))
        stack.enter_context(_set_environment_variable("PJRT_NPROC", xla_limit))
        # A lower limit, such as OMP_NUM_THREADS, is preserved.
        if any(pool["num_threads"] > limit for pool in threadpool_info()):
            stack.enter_context(threadpool_limits(limit))
        yield


def count_allowed_cores() -> int:
    """Return the minimum of the machine's, the CPU affinity's, the cgroup's and SLURM's limits."""
    limits = [
        os.cpu_count() or 1,
        len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else None,
        proclimits.get_cpu_limit(),
        int(os.environ.get("SLURM_CPUS_PER_TASK") or os.environ.get("SLURM_CPUS_ON_NODE") or 0),
    ]
    return math.ceil(min(filter(None, limits)))


def has_accelerator() -> bool:
    """Whether JAX computes on a GPU or TPU. On a CPU, BLAS is as fast and needs no compilation."""
    return jax.default_backend() != "cpu"


def get_cache_directory() -> Path:
    return Path(os.environ.get("STORM_JAX_CACHE") or user_cache_path("storm-jax")).expanduser()


def enable_compilation_cache() -> None:
    """Enable JAX's persistent compilation cache, unless the user has configured it."""
    if jax.config.values["jax_compilation_cache_dir"] is None:
        jax.config.update("jax_compilation_cache_dir", str(get_cache_directory() / "compiled"))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
        # A full or read-only cache only causes recompilation.
        warnings.filterwarnings("ignore", "Error .* persistent compilation cache")


@contextmanager
def _set_environment_variable(name: str, value: str) -> Iterator[None]:
    previous = os.environ.get(name)
    os.environ[name] = value
    try:
        yield
    finally:
        del os.environ[name]
        if previous is not None:
            os.environ[name] = previous
