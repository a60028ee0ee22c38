"""Memory and threads stay within what the process is allowed."""

import os
from types import SimpleNamespace

import proclimits
import psutil
import pytest
from threadpoolctl import threadpool_info

from _storm_common.errors import InputError
from _storm_common.memory import get_available_memory, require_memory
from _storm_common.resources import get_thread_count, limit_threads


@pytest.mark.skipif(not psutil.LINUX, reason="only Linux has cgroups")
@pytest.mark.parametrize(
    ("statistics", "expected"),
    [
        ("active_file 0\ninactive_file 50000000\n", 1e8),
        ("active_file 300000000\ninactive_file 50000000\nfile_dirty 70000000\n", 3.8e8),
        ("active_file 7\ntotal_active_file 300000000\n", 4e8),
    ],
)
def test_a_cgroup_limits_memory_but_its_clean_page_cache_is_available(
    monkeypatch, tmp_path, statistics, expected
):
    (tmp_path / "memory.stat").write_text(statistics)
    description = SimpleNamespace(memory_limit_level=str(tmp_path))
    monkeypatch.setattr(proclimits, "describe", lambda: description)
    monkeypatch.setattr(proclimits, "get_memory_budget", lambda: SimpleNamespace(available=1e8))
    assert get_available_memory() == expected
    with pytest.raises(InputError, match=rf"0\.5 GB of memory, but {expected / 1e9:.1f} GB"):
        require_memory(5e8, "This step", "")


def test_a_cgroup_limits_threads(monkeypatch):
    monkeypatch.setattr(proclimits, "get_cpu_limit", lambda: 0.5)
    assert get_thread_count() == 1


@pytest.mark.parametrize("limit", ["SLURM_MEM_PER_NODE", "SLURM_MEM_PER_CPU"])
def test_a_slurm_job_limits_memory_and_threads(monkeypatch, limit):
    monkeypatch.setenv(limit, str(psutil.Process().memory_info().rss // 2**20 + 100))
    monkeypatch.setenv("SLURM_CPUS_ON_NODE", "1")
    assert get_available_memory() == pytest.approx(1e8, rel=0.2)
    assert get_thread_count() == 1


@pytest.mark.skipif(not psutil.LINUX, reason="only Linux enforces it")
def test_ulimit_limits_memory():
    process = psutil.Process()
    previous_limits = process.rlimit(psutil.RLIMIT_AS)
    process.rlimit(psutil.RLIMIT_AS, (process.memory_info().vms + 300_000_000, previous_limits[1]))
    try:
        assert get_available_memory() == pytest.approx(3e8, rel=0.2)
    finally:
        process.rlimit(psutil.RLIMIT_AS, previous_limits)


def test_the_thread_count_can_be_set(monkeypatch):
    monkeypatch.setenv("STORM_JAX_THREADS", "12")
    with limit_threads("1"):
        assert get_thread_count() == 1
        assert all(pool["num_threads"] == 1 for pool in threadpool_info())
    assert get_thread_count() == 12
    assert "PJRT_NPROC" not in os.environ
    with pytest.raises(InputError, match="'many'"), limit_threads("many"):
        pass
