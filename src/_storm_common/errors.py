"""The exception for invalid input, and the validators that both packages share."""

import unicodedata
from collections.abc import Collection, Iterable
from itertools import islice
from numbers import Integral


class InputError(ValueError):
    """The data or the options cannot give a correct result. The message says what to change."""


def format_values(values: Iterable[object], max_count: int = 8) -> str:
    """Quote the first `max_count` values for an error message."""
    quoted = [repr(str(value)) for value in islice(values, max_count + 1)]
    if len(quoted) > max_count:
        quoted[-1] = "..."
    return ", ".join(quoted) or "none"


def require_choice(option: str, value: object, choices: Collection[str]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise InputError(
            f"Expected {option} to be one of {format_values(choices, 20)}; got {value!r}."
        )


def require_integer(option: str, value: object, minimum: int = 1) -> None:
    if not isinstance(value, Integral) or int(value) < minimum:
        raise InputError(
            f"Expected {option} to be a whole number of at least {minimum}; got {value!r}."
        )


def require_distinct_labels(labels: Iterable[object], description: str) -> None:
    """Refuse group labels that differ only in letter case or whitespace."""
    spelling_by_key: dict[str, str] = {}
    for label in map(str, labels):
        key = "".join(unicodedata.normalize("NFKC", label).casefold().split())
        spelling = spelling_by_key.setdefault(key, label)
        if spelling != label:
            raise InputError(
                f"The values {spelling!r} and {label!r} of {description} are ambiguous: they "
                "differ only in letter case or spaces. Use one spelling for one group, or "
                "distinct names for two."
            )
