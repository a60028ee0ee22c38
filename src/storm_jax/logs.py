"""Print the package's log messages, unless the application has configured logging itself."""

import logging
import sys


class _FallbackHandler(logging.Handler):
    """Prints a record only if no other handler would receive it."""

    def __init__(self, logger: logging.Logger) -> None:
        super().__init__()
        self.logger = logger

    def emit(self, record: logging.LogRecord) -> None:
        printing = [x for x in self.logger.handlers if not isinstance(x, logging.NullHandler)]
        if printing == [self] and not logging.root.handlers:
            print(self.format(record), file=sys.stderr)


def enable_default_logging(package: str) -> None:
    """Configure only the logger of `package`. Raising its level suppresses the messages."""
    logger = logging.getLogger(package)
    logger.setLevel(logger.level or logging.INFO)
    logger.addHandler(_FallbackHandler(logger))
