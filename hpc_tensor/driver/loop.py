"""Iterating a solver until it is done or asked to stop."""

import logging
import math
import signal
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from hpc_tensor.driver.meter import COSTS, Meter
from hpc_tensor.driver.options import DriverOptions
from hpc_tensor.driver.stopping import Listener, listening
from hpc_tensor.errors import InputError, Stopped
from hpc_tensor.notices import log_notice
from hpc_tensor.options import FitOptions
from hpc_tensor.parallel.group import Group
from hpc_tensor.solvers.base import Score, Solver
from hpc_tensor.tensor import SparseTensor

if TYPE_CHECKING:
    from hpc_tensor.driver.checkpoints import Checkpoints

Record = dict[str, Any]
Progress = Callable[[Record], None]

_log = logging.getLogger(__name__)


@contextmanager
def driving(options: FitOptions, driver: DriverOptions, group: Group) -> Iterator["Driver"]:
    """Surround a whole fit, reading and saving included, with its signal handlers, clock and lock. Collective."""
    with ExitStack() as stack:
        listener = stack.enter_context(listening(can_save=driver.checkpoint is not None))
        checkpoints = None
        if driver.checkpoint is not None:
            from hpc_tensor.driver.checkpoints import checkpoints_in

            n_parity = 1 if driver.checkpoint_parity is None else driver.checkpoint_parity
            checkpoints = stack.enter_context(checkpoints_in(Path(driver.checkpoint), n_parity, options, group))
        yield Driver(options, driver, group, listener, checkpoints)


class Driver:
    """Call `accept` once the data is read, then `iterate`, then `leave_if_stopped`. All are collective."""

    def __init__(
        self,
        options: FitOptions,
        driver: DriverOptions,
        group: Group,
        listener: Listener,
        checkpoints: "Checkpoints | None",
    ) -> None:
        self._options, self._group, self._listener, self._checkpoints = options, group, listener, checkpoints
        self._every_iterations, self._every_seconds = driver.interval()
        self._deadline = listener.began + driver.limit_seconds()
        self._saved_at = time.monotonic()
        self._source = ""
        self.is_legacy = bool(checkpoints and checkpoints.is_legacy)  # whether release 0.1.0 began this fit

    def accept(self, tensor: SparseTensor) -> None:
        """Refuse checkpoints of other data, before a solver is built for it."""
        self._source = tensor.source
        if self._checkpoints:
            self._checkpoints.accept(tensor)

    def iterate(self, solver: Solver, progress: Progress | None) -> dict[str, Any]:
        """Run `solver` and return the summary of its iterations.

        However early a stop is requested, one iteration runs, so a job that is always requeued does end.
        """
        options, checkpoints = self._options, self._checkpoints
        history, converged = checkpoints.resume(solver) if checkpoints else ([], False)
        resumed_from, stopped = len(history), None
        finished = converged or len(history) >= options.iters
        while not (finished or stopped):
            record, converged = self._step(solver, history)
            history.append(record)
            if progress:
                progress(record)
            finished = converged or len(history) >= options.iters
            # The first iteration of a run also loads kernels, so it foretells nothing.
            request, is_due = self._agree(len(history), record["seconds"] * (len(history) > resumed_from + 1))
            stopped = None if finished else request
            if checkpoints and (is_due or finished or stopped):
                checkpoints.save(solver, history, converged)
                self._saved_at = time.monotonic()
        return {
            "iterations": len(history),
            "converged": converged,
            "resumed_from": resumed_from or None,
            "stopped": stopped,
            "checkpoint_seconds": checkpoints.held_seconds if checkpoints else None,
            **{key: value for key, value in history[-1].items() if key not in ("iteration", *COSTS)},
            "history": history,
        }

    def leave_if_stopped(self, summary: dict[str, Any]) -> None:
        """Raise Stopped once a stopped fit's checkpoint is on the disk. With no checkpoint, its model stands."""
        if summary["stopped"] and self._checkpoints:
            self._checkpoints.wait()
            message = f"{self._describe_stop(summary)}, and saved in {self._checkpoints.folder}."
            raise Stopped(f"{message} Run it again to carry on.", summary)

    def report_early_stop(self, summary: dict[str, Any]) -> None:
        """Say that a stopped fit's model is unfinished. Call it once the model is saved, since a warning may raise."""
        if summary["stopped"]:
            remedy = "With --checkpoint, a stopped fit can carry on."
            log_notice(
                _log, f"{self._describe_stop(summary)}: the model is the fit so far. {remedy}", self._group.process == 0
            )

    def _describe_stop(self, summary: dict[str, Any]) -> str:
        return f"Stopped by {summary['stopped']} after iteration {summary['iterations']} of {self._options.iters}"

    def _step(self, solver: Solver, history: list[Record]) -> tuple[Record, bool]:
        meter = Meter(self._group)
        score = solver.step(len(history) + 1)
        record = {"iteration": len(history) + 1, **meter.record(), "loss": score.loss}
        if not math.isfinite(score.loss):
            raise InputError(
                f"{self._source}: the fit diverged, with a loss of {score.loss} in iteration "
                f"{record['iteration']}. Scale the values down, or use float64, a higher --reg or a smaller step."
            )
        record |= score.extra | ({} if score.fit is None else {"fit": score.fit})
        return record, _has_converged(score, history, self._options.tol)

    def _agree(self, iteration: int, next_seconds: float) -> tuple[str | None, bool]:
        """Return what has asked any process to stop, and whether to save. Signals and clocks differ among them."""
        now = time.monotonic()
        is_due = now - self._saved_at >= self._every_seconds
        is_due |= self._every_iterations > 0 and iteration % self._every_iterations == 0
        is_due |= bool(self._checkpoints and self._checkpoints.has_failed)  # the next save raises it
        votes = np.array([self._listener.signal, now + next_seconds >= self._deadline, is_due], np.int64)
        number, is_late, is_due = self._group.allreduce(votes, "max").tolist()
        return signal.Signals(number).name if number else "the time limit" if is_late else None, bool(is_due)


def _has_converged(score: Score, history: list[Record], tol: float) -> bool:
    if tol == 0 or score.done is not None:
        return tol > 0 and bool(score.done)
    if not history:
        return False
    if score.fit is not None:
        return abs(score.fit - history[-1]["fit"]) < tol
    return abs(score.loss - history[-1]["loss"]) <= tol * abs(history[-1]["loss"])
