"""Refuse work that cannot fit in memory before any of it is done."""

import os
from pathlib import Path

import numpy as np
import proclimits
import psutil

from _storm_common.errors import InputError


def require_memory(byte_count: float | np.integer, purpose: str, advice: str) -> None:
    available = get_available_memory()
    if byte_count > available:
        raise InputError(
            f"{purpose} needs {byte_count / 1e9:.1f} GB of memory, "
            f"but {available / 1e9:.1f} GB is available. {advice}"
        )


def get_available_memory() -> float:
    """Return the bytes left under the tightest limit: machine, cgroup, SLURM job or `ulimit`."""
    process = psutil.Process()
    usage = process.memory_info()
    remaining = [psutil.virtual_memory().available, _get_slurm_limit() - usage.rss]
    if budget := proclimits.get_memory_budget():
        remaining.append(budget.available + _get_active_page_cache())
    if psutil.LINUX:
        for resource, size in ((psutil.RLIMIT_AS, usage.vms), (psutil.RLIMIT_DATA, usage.data)):
            soft_limit, _ = process.rlimit(resource)
            if soft_limit != psutil.RLIM_INFINITY:
                remaining.append(soft_limit - size)
    return max(0, min(remaining))


def _get_active_page_cache() -> int:
    """Return the cgroup's clean active page cache, which proclimits counts as used.

    The kernel reclaims it on demand, and any input file that is read twice ends up in it.
    """
    cgroup_directory = proclimits.describe().memory_limit_level
    if not psutil.LINUX or cgroup_directory is None:
        return 0
    lines = Path(cgroup_directory, "memory.stat").read_text().splitlines()
    # Version 1 has each counter twice. The later one, prefixed by "total_", includes subgroups.
    sizes = {name.removeprefix("total_"): int(size) for name, size in map(str.split, lines)}
    unflushed = sum(
        sizes.get(name, 0) for name in ("file_dirty", "file_writeback", "dirty", "writeback")
    )
    # proclimits has already subtracted unflushed pages from the inactive cache.
    active_unflushed = max(0, unflushed - sizes.get("inactive_file", 0))
    return max(0, sizes.get("active_file", 0) - active_unflushed)


def _get_slurm_limit() -> float:
    """Some clusters enforce this limit by polling, without a cgroup. A value of 0 means none."""
    node_megabytes, cpu_megabytes, cpu_count = (
        int(os.environ.get(f"SLURM_{name}") or 0)
        for name in ("MEM_PER_NODE", "MEM_PER_CPU", "CPUS_ON_NODE")
    )
    return 2**20 * (node_megabytes or cpu_megabytes * cpu_count) or float("inf")
