"""One output file from many processes, in process order, whole or not at all.

Process 0 alone writes the file. The others encode their batches at the same time, keep them in a nameless file
beside it, and then hand them over one by one.
"""

import pickle
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np

from hpc_tensor.errors import STANDARD_OUTPUT
from hpc_tensor.io.atomic import check_output, replacing, unwritable
from hpc_tensor.io.text import COMPRESSIONS
from hpc_tensor.parallel.group import Group
from hpc_tensor.permissions import Readers

Put = Callable[[Any], Any]
Sink = Callable[[Any], AbstractContextManager[Put]]


def compressed(data: bytes, path: Path | None) -> bytes:
    """Return `data` as the suffix of `path` asks. Pieces that are compressed apart can be joined end to end."""
    module = COMPRESSIONS.get(path.suffix.lower()) if path else None
    levels: dict[Any, dict[str, int]] = {"gzip": {"compresslevel": 1, "mtime": 0}, "lzma": {"preset": 1}}
    return import_module(module).compress(data, **levels.get(module, {})) if module else data


@contextmanager
def byte_sink(path: Path | None) -> Iterator[Put]:
    sys.stdout.flush()
    with path.open("wb") if path else nullcontext(sys.stdout.buffer) as file:
        yield file.write
        file.flush()


@contextmanager
def ordered_writer(path: Path | None, sink: Sink, group: Group, readers: Readers) -> Iterator[Put]:
    """Yield a function that takes picklable items for `sink`, which opens a path or None. Collective."""
    failures: list[OSError] = []
    sizes: list[int] = []

    def attempt(step: Callable[..., Any], *arguments: Any) -> Any:
        """Keep a failure for later, since the other processes are not here to share it."""
        try:
            return None if failures else step(*arguments)
        except OSError as error:
            if path is None and group.n_procs == 1:
                raise
            failures.append(error)

    def agree() -> None:
        with group.together():
            if failures:
                raise unwritable(path or Path(STANDARD_OUTPUT), failures[0])

    with ExitStack() as stack:
        with group.together():
            if path and group.process == 0:
                check_output(path)
        if group.process > 0:
            spool = attempt(lambda: stack.enter_context(tempfile.TemporaryFile(dir=path and path.parent)))
            put = lambda item: sizes.append(spool.write(pickle.dumps(item, 5)))  # noqa: E731
        else:
            put = attempt(lambda: stack.enter_context(sink(path and stack.enter_context(replacing(path, readers)))))
        agree()
        yield lambda item: attempt(put, item)
        if group.process > 0:
            attempt(spool.seek, 0)
        agree()
        for process, its_sizes in enumerate(group.allgather(sizes)):
            for size in its_sizes if group.process in (0, process) else ():
                if group.process > 0:
                    group.exchange([(0, np.frombuffer(spool.read(size), np.uint8))], [])
                else:
                    group.exchange([], [(process, data := np.empty(size, np.uint8))])
                    attempt(put, pickle.loads(data.data))
        agree()
        with group.together():
            stack.close()
