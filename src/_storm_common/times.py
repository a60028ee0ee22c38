"""Parse times as people write them: 2, "15min", "2 h", "day 3", "D10", "24hpi"."""

import math
import re
from collections.abc import Iterable
from datetime import timedelta
from numbers import Real
from typing import NamedTuple

HOURS_PER_UNIT = {"h": 1.0, "min": 1 / 60, "s": 1 / 3600, "d": 24.0, "w": 168.0}

_UNIT_PATTERNS = {
    "h": "h|hrs?|hours?|hp[if]",
    "min": "m|mins?|minutes?",
    "s": "s|secs?|seconds?",
    "d": "d|days?|dp[icf]",
    "w": "w|wks?|weeks?",
}
_UNIT = "|".join(_UNIT_PATTERNS.values())
_NUMBER = r"[-+]?(?:\d+\.?\d*|\.\d+)(?:e[-+]?\d+)?"
_NUMBER_FIRST = re.compile(rf"(?P<number>{_NUMBER})[\s_.-]*(?P<unit>{_UNIT})?\.?")
# A single leading m or s numbers a mouse or a sample. R writes "day 3" as "day.3".
_UNIT_FIRST = re.compile(rf"(?![ms][^a-z])(?P<unit>{_UNIT})[\s_.]*(?P<number>{_NUMBER})")
_MINUTES_OR_MONTHS = re.compile(r"(1?\d|2[0-4])(\.\d+)?[\s_.-]*m")


class Time(NamedTuple):
    number: float
    unit: str | None = None

    def to_hours(self, default_unit: str = "h") -> float:
        """Convert to hours, rounded so that 6 min equals 0.1 h."""
        return round(self.number * HOURS_PER_UNIT[self.unit or default_unit], 9)


def parse_times(values: Iterable[object]) -> list[Time | None]:
    """Parse the values of one column. A value that is invalid or ambiguous gives None."""
    values = [normalize_time_text(value) if isinstance(value, str) else value for value in values]
    unit_first = [text for text in values if isinstance(text, str) and _UNIT_FIRST.fullmatch(text)]
    # The hyphen in "day-3" is a minus sign next to "day0", but a separator if every value has one.
    if all("-" in text for text in unit_first):
        values = [
            re.sub(r"^([a-z]+)-", r"\1 ", value) if isinstance(value, str) else value
            for value in values
        ]
    times = [_parse_time(value) for value in values]
    if not any(time and time.unit in ("d", "w") for time in times):
        return times
    return [
        None if _MINUTES_OR_MONTHS.fullmatch(str(value)) else time
        for value, time in zip(values, times, strict=True)
    ]


def normalize_time_text(text: str) -> str:
    return text.strip().lower().replace("\N{MINUS SIGN}", "-")


def _parse_time(value: object) -> Time | None:
    if isinstance(value, timedelta):
        return Time(value.total_seconds(), "s")
    if isinstance(value, Real) and not isinstance(value, bool):
        return Time(float(value)) if math.isfinite(value) else None
    if not isinstance(value, str):
        return None
    match = _NUMBER_FIRST.fullmatch(value) or _UNIT_FIRST.fullmatch(value)
    if match is None:
        return None
    spelling = match["unit"] or ""
    units = (unit for unit, pattern in _UNIT_PATTERNS.items() if re.fullmatch(pattern, spelling))
    return Time(float(match["number"]), next(units, None))
