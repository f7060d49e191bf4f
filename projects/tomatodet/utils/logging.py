"""The `tomatodet` logger. It writes to stderr, which leaves stdout for results.

A host program silences it with `logging.getLogger("tomatodet").setLevel(logging.ERROR)`, or replaces its
handler to route the records elsewhere.
"""

import logging
import sys


class StderrHandler(logging.Handler):
    """Writes to the current `sys.stderr`, escaping the control characters that a file name may contain."""

    def emit(self, record: logging.LogRecord) -> None:
        text = self.format(record)
        escaped = (char if char.isprintable() or char in "\n\t" else ascii(char)[1:-1] for char in text)
        print("".join(escaped), file=sys.stderr, flush=True)


logger = logging.getLogger("tomatodet")
if logger.level == logging.NOTSET:
    logger.setLevel(logging.INFO)
if not logger.handlers:
    logger.addHandler(StderrHandler())
    logger.propagate = False
