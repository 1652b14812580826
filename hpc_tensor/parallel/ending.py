"""Ending a job with one message and one exit status, whether all its processes fail or only some."""

import os
import sys
import time
import traceback
from contextlib import suppress
from types import TracebackType
from typing import Any, NoReturn

from hpc_tensor.errors import STANDARD_OUTPUT, InputError, Stopped
from hpc_tensor.parallel.launch import completes, launched_process, mpi

FAILED = 1
BAD_INPUT = 2
RUN_AGAIN = 75
INTERRUPTED = 130
PIPE_CLOSED = 141

_PATIENCE_SECONDS = 2.0  # for the other processes to meet the same error
_DELIVERY_SECONDS = 0.25  # for a message to reach another process, or the launcher

_in_company = False
_alarm: Any = None  # a communicator of the whole job that only failing processes use


def end_together_on_errors(comm: Any) -> None:
    """Make an uncaught exception end the whole job, since the other processes would wait for ever. Collective."""
    global _alarm, _in_company
    if _alarm is None and comm.Get_size() == mpi().COMM_WORLD.Get_size():
        _alarm = comm.Dup()
    if _in_company:
        return
    former = sys.excepthook

    def hook(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
        try:
            if former is not sys.__excepthook__:
                former(kind, error, trace)
        finally:
            end(error)

    sys.excepthook, _in_company = hook, True


def _outcome(error: BaseException) -> tuple[int, str]:
    match error:
        case InputError():
            return BAD_INPUT, f"error: {error}\n"
        case Stopped():
            return RUN_AGAIN, f"{error}\n"
        case KeyboardInterrupt():
            return INTERRUPTED, ""
        case BrokenPipeError():
            return PIPE_CLOSED, ""
        case OSError() if error.filename == STANDARD_OUTPUT:
            remedy = "Redirect it to a file system with enough space, or raise the file size limit."
            return BAD_INPUT, f"error: {STANDARD_OUTPUT}: is incomplete: {error.strerror}. {remedy}\n"
        case MemoryError():
            cause = f" ({error})" if str(error) else ""
            return FAILED, f"error: out of memory{cause}. Lower --rank, use --dtype float32, or use more nodes.\n"
    return FAILED, "".join(traceback.format_exception(error))


def end(error: BaseException) -> NoReturn:
    """Report `error` once and end every process, whether or not the others call this too."""
    status, message = _outcome(error)
    if _alarm is not None and completes(_alarm.Ibarrier(), _PATIENCE_SECONDS):
        outcomes = _alarm.allgather((status, message))
        status, message = next((outcome for outcome in outcomes if outcome[1]), outcomes[0])
        first = _alarm.Get_rank() == 0
        _last_words(message * first)
        _alarm.Barrier()  # a launcher may kill the rest as soon as one process exits
        # srun -K counts 75 as a failure, and reports the kill in its place.
        sys.exit(status if first or status != RUN_AGAIN else 0)
    if _in_company:
        _abort(status, message)
    # This process is alone, or MPI did not start.
    first = launched_process() == 0
    _last_words(message * first)
    time.sleep(0 if first else _PATIENCE_SECONDS)
    sys.exit(status)


def _abort(status: int, message: str) -> NoReturn:
    if _alarm is not None and _another_speaks():
        time.sleep(5 * _PATIENCE_SECONDS)  # it ends the job long before this
    _last_words(message)
    time.sleep(_DELIVERY_SECONDS)
    mpi().COMM_WORLD.Abort(status)
    os._exit(status)


def _another_speaks() -> bool:
    """Tell the later processes that this one has failed, and return whether an earlier one has."""
    for later in range(_alarm.Get_rank() + 1, _alarm.Get_size()):
        _alarm.Isend(b"", later).Free()
    return completes(_alarm.Irecv(bytearray()), _DELIVERY_SECONDS)


def _last_words(message: str) -> None:
    """Write to standard error, then silence both streams: MPI's abort and a flush to a closed pipe would complain."""
    for descriptor, stream, text in (1, sys.stdout, ""), (2, sys.stderr, message):
        with suppress(OSError):
            print(text, end="", file=stream, flush=True)
        os.dup2(os.open(os.devnull, os.O_WRONLY), descriptor)
