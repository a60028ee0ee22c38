"""Progress of long steps: a bar in a terminal or a notebook, and periodic lines in a log file."""

import sys
import time
from collections.abc import Iterable, Iterator
from operator import length_hint
from typing import TypeVar

from tqdm import tqdm

T = TypeVar("T")
_BAR_DELAY_SECONDS = 2.0
_LOG_INTERVAL_SECONDS = 30.0


def track_progress(steps: Iterable[T], description: str, total: int | None = None) -> Iterable[T]:
    """Iterate over `steps`, and report progress on standard error if that takes long."""
    total = total or length_hint(steps)
    if total == 1:
        return steps
    if sys.stderr.isatty() or "ipykernel" in sys.modules:
        return tqdm(steps, description, total or None, leave=False, delay=_BAR_DELAY_SECONDS)
    return _log_progress(steps, description, total)


def _log_progress(steps: Iterable[T], description: str, total: int) -> Iterator[T]:
    start_time = last_log_time = time.monotonic()
    for step_count, step in enumerate(steps, start=1):
        yield step
        now = time.monotonic()
        if now - last_log_time >= _LOG_INTERVAL_SECONDS:
            completed = f"{step_count} of {total}" if total else step_count
            print(f"{description}: {completed} steps in {now - start_time:.0f} s", file=sys.stderr)
            last_log_time = now
