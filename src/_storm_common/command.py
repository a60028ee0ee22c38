"""What both commands share: errors as one message, and atomic output directories."""

import argparse
import logging
import re
import signal
import sys
import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import NoReturn

from _storm_common.errors import InputError, format_values
from _storm_common.paths import PathLike, create_staging_directory
from _storm_common.resources import enable_compilation_cache, limit_threads


def add_output_options(parser: argparse.ArgumentParser, default: str | None = None) -> None:
    parser.add_argument(
        "--out", type=Path, default=default, required=default is None, help="output directory"
    )
    parser.add_argument("--overwrite", action="store_true", help="replace earlier results")
    parser.add_argument("--threads", help="number of threads (default: all that are allowed)")


def run_command(parser: argparse.ArgumentParser, argv: Sequence[str] | None, package: str) -> int:
    """Call the `action` that the chosen subcommand set, and return the exit status."""
    arguments = parser.parse_args(argv)
    enable_compilation_cache()
    try:
        with _log_to_stderr(package), _raise_on_sigterm(), limit_threads(arguments.threads):
            arguments.action(arguments)
    except KeyboardInterrupt:
        print(f"{parser.prog}: interrupted.", file=sys.stderr)
        return 130
    except (InputError, OSError, MemoryError, _Terminated) as error:
        message = f"Out of memory. {error}" if isinstance(error, MemoryError) else str(error)
        message = _translate_option_names(message, vars(arguments))
        print(f"{parser.prog}: error: {message}", file=sys.stderr)
        return 2
    return 0


def _translate_option_names(message: str, names: Iterable[str]) -> str:
    """Replace `size_factor=` by `--size-factor`, except in the arguments of a Python call."""

    def format_option(match: re.Match[str]) -> str:
        option = "--" + match["name"].replace("_", "-")
        return f"{option} {match['value']}" if match["value"] else option

    pattern = rf"(?<!\S)(?P<name>{'|'.join(names)})=(?:True|(?P<value>['\w])?)(?![^(]*\))"
    return re.sub(pattern, format_option, message)


class _Terminated(BaseException):
    """Raised on SIGTERM. Like KeyboardInterrupt, it is not caught by `except Exception`."""


@contextmanager
def _raise_on_sigterm() -> Iterator[None]:
    """By default SIGTERM, which job schedulers send, exits Python without running cleanup code."""

    def raise_terminated(*_: object) -> NoReturn:
        raise _Terminated("Stopped by SIGTERM before the results were complete.")

    with ExitStack() as cleanup:
        if threading.current_thread() is threading.main_thread():
            previous_handler = signal.signal(signal.SIGTERM, raise_terminated)
            cleanup.callback(signal.signal, signal.SIGTERM, previous_handler)
        yield


@contextmanager
def _log_to_stderr(package: str) -> Iterator[None]:
    logger, handler = logging.getLogger(package), logging.StreamHandler()
    previous_level = logger.level
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(previous_level)


@contextmanager
def stage_output_directory(
    output_directory: Path,
    file_names: Sequence[str],
    *,
    inputs: Iterable[PathLike] = (),
    overwrite: bool = False,
) -> Iterator[Path]:
    """Yield a staging directory whose files move to `output_directory` if the block succeeds.

    `file_names` are all the files that the command can write. Enter before the work starts, so
    that a conflict is reported immediately.
    """
    _validate_output_directory(output_directory, file_names, inputs, overwrite)
    created = [path for path in (output_directory, *output_directory.parents) if not path.exists()]
    output_directory.mkdir(parents=True, exist_ok=True)
    try:
        with create_staging_directory(output_directory) as staging_directory:
            yield staging_directory
            for name in file_names:
                if (staging_directory / name).exists():
                    (staging_directory / name).replace(output_directory / name)
                else:  # A stale file would be mistaken for a result of this run.
                    (output_directory / name).unlink(missing_ok=True)
    except BaseException:
        with suppress(OSError):
            for directory in created:
                directory.rmdir()
        raise


def _validate_output_directory(
    directory: Path, file_names: Sequence[str], inputs: Iterable[PathLike], overwrite: bool
) -> None:
    if directory.exists() and not directory.is_dir():
        raise InputError(f"Expected --out to be a directory; {directory} is a file.")
    conflicts = [directory / name for name in file_names if (directory / name).exists()]
    for source in filter(Path.exists, map(Path, inputs)):
        if any(map(source.samefile, conflicts)):
            raise InputError(f"The results would overwrite the input {source}. Use another --out.")
        if directory.resolve().is_relative_to(source.resolve()):
            raise InputError(
                f"The results could overwrite the input {source}, which contains --out. "
                "Use another --out."
            )
    if subdirectories := [path.name for path in conflicts if path.is_dir()]:
        raise InputError(
            f"{directory} has a directory named {format_values(subdirectories)}. Use another --out."
        )
    if conflicts and not overwrite:
        raise InputError(
            f"{directory} already contains {format_values(path.name for path in conflicts)}. "
            "Use another --out, or --overwrite to replace them."
        )
