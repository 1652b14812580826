"""A standard output on which no write is cut short in silence."""

import io
import sys
from typing import Any

from hpc_tensor.errors import STANDARD_OUTPUT


class _NamedFile(io.FileIO):
    def write(self, data: Any) -> int:
        try:
            return super().write(data)
        except OSError as error:
            error.filename = STANDARD_OUTPUT
            raise


def buffer_standard_output() -> None:
    """Replace `sys.stdout` with a buffered stream whose errors carry the file name STANDARD_OUTPUT.

    Under PYTHONUNBUFFERED, Python writes to the raw file and drops what a short write leaves. A buffer retries it.
    """
    raw = _NamedFile(sys.stdout.fileno(), "w", closefd=False)
    sys.stdout = io.TextIOWrapper(io.BufferedWriter(raw), sys.stdout.encoding, sys.stdout.errors, line_buffering=True)
