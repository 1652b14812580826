"""A fit's checkpoints: choosing one to resume from, and saving new ones while the fit goes on."""

import logging
import time
from collections.abc import Iterable, Iterator
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from hpc_tensor.driver.identity import data_differences, describe_data, describe_options, option_differences
from hpc_tensor.errors import InputError
from hpc_tensor.io import checkpoint_folder as folders
from hpc_tensor.io.checkpoint import Checkpoint, lost_files, read_index, read_rows, repair, snapshot, write_checkpoint
from hpc_tensor.io.checkpoint_image import Image
from hpc_tensor.kernels.arrays import beside, on_host
from hpc_tensor.notices import log_notice
from hpc_tensor.options import FitOptions
from hpc_tensor.parallel.group import Group
from hpc_tensor.solvers.base import Solver, State
from hpc_tensor.tensor import SparseTensor

_log = logging.getLogger(__name__)

_SHARED = "shared "
_OPTIONAL = "optional_"  # an array so named may be absent from a checkpoint or a solver, as when --tol changes
# The header's key for the version of the rules that turn a file into the fitted entries. Release 0.1.0 wrote none.
_DATA_RULES, _LEGACY_DATA_RULES, _CURRENT_DATA_RULES = "data_rules", 1, 2


def has_legacy_checkpoint(directory: str | Path | None, group: Group) -> bool:
    """Return whether `directory` holds a fit that release 0.1.0 began. Collective."""
    if directory is None:
        return False
    is_legacy = False
    with group.together():
        if group.process == 0 and Path(directory).is_dir():
            found = filter(None, map(read_index, folders.committed(Path(directory))))
            is_legacy = _is_legacy(checkpoint.header for checkpoint in found)
    return bool(group.broadcast(is_legacy))


def _is_legacy(headers: Iterable[dict[str, Any]]) -> bool:
    return any(header.get(_DATA_RULES, _LEGACY_DATA_RULES) == _LEGACY_DATA_RULES for header in headers)


class Checkpoints:
    """The checkpoints in a locked folder. Every method is collective."""

    def __init__(self, folder: Path, n_parity: int, options: FitOptions, group: Group, executor: Executor) -> None:
        self.folder, self._n_parity, self._options, self._group = folder, n_parity, options, group
        self.held_seconds = 0.0  # for which saving has held up the fit
        self._executor, self._writers = executor, group.for_another_thread()
        self._saving: Future[Path] | None = None
        self._images: list[Image] = []
        self._identity: dict[str, Any] = {}
        self._found: dict[Path, Checkpoint | None] = {}
        self._chosen: Checkpoint | None = None
        self._newest: list[Path] = []  # the last sound checkpoint, if any
        with group.together():
            if group.process == 0:
                self._identity["options"] = describe_options(options)
                self._found = {path: read_index(path) for path in folders.committed(folder)}
                self._check_options()
            elif not (folder / folders.LOCK).exists():
                raise InputError(f"{folder}: is not seen by every process. Use a file system that all nodes share.")
        self._found = group.broadcast(self._found)
        self.is_legacy = _is_legacy(self._headers())
        self._identity[_DATA_RULES] = _LEGACY_DATA_RULES if self.is_legacy else _CURRENT_DATA_RULES

    def _headers(self) -> list[dict[str, Any]]:
        return [checkpoint.header for checkpoint in self._found.values() if checkpoint]

    def _check_options(self) -> None:
        for header in self._headers():
            self._refuse(option_differences(header["options"], self._options))
            if (done := len(header["history"])) > self._options.iters:
                raise InputError(
                    f"{self.folder}: holds a checkpoint of iteration {done}, past --iters {self._options.iters}. "
                    f"Give --iters {done} or more, or another folder to start afresh."
                )

    def _refuse(self, differences: list[str]) -> None:
        if differences:
            legacy_remedy = (
                " Release 0.1.0 began that fit. If the command and the data are unchanged, it misread the file, as "
                "CHANGELOG.md describes: start afresh, or finish the fit with that release."
            )
            raise InputError(
                f"{self.folder}: holds a checkpoint of another fit: {'; '.join(differences)}. Repeat the first "
                "command to resume it, or give --checkpoint another folder to start afresh."
                + legacy_remedy
                * _is_legacy(self._headers())
            )

    def accept(self, tensor: SparseTensor) -> None:
        """Refuse checkpoints of other data, and choose the newest that is sound or can be made so."""
        self._identity["data"] = self._group.broadcast(describe_data(tensor))
        for header in self._headers():
            self._refuse(data_differences(header["data"], self._identity["data"]))
        damage: list[str] = []
        for path, checkpoint in self._found.items():
            lost = lost_files(checkpoint, self._group) if checkpoint else ["every index file"]
            if checkpoint and (not lost or repair(checkpoint, lost, self._group)):
                notes = [f"{text}. Falling back to the checkpoint before." for text in damage]
                notes += [f"{path}: {', '.join(lost)} missing or damaged, and rebuilt from parity."] * bool(lost)
                for note in notes:
                    log_notice(_log, note, self._group.process == 0)
                self._chosen, self._newest = checkpoint, [path]
                return
            damage.append(f"{path}: cannot be rebuilt, with {', '.join(lost)} missing or damaged")
        if damage:
            raise InputError(f"{'; '.join(damage)}. Restore the files, or delete {self.folder} to start afresh.")

    def resume(self, solver: Solver) -> tuple[list[dict[str, Any]], bool]:
        """Restore the solver, if there is a checkpoint. Return the history so far, and whether it had converged."""
        if self._chosen is None:
            return [], False
        header, fresh = self._chosen.header, solver.state()
        saved, wanted = header["layout"], _layout(fresh)
        for key in saved.keys() | wanted.keys():
            may_lack = key.removeprefix(_SHARED).startswith((_OPTIONAL, *fresh.unused)) and not (
                key in saved and key in wanted
            )
            if saved.get(key) != wanted.get(key) and not may_lack:
                self._refuse([f"its solver kept another {key}, so another version of hpc_tensor wrote it"])
        names = sorted(key for key in saved if not key.startswith(_SHARED))
        rows = {
            name: read_rows(self._chosen, names.index(name), owned, self._group) if name in names else owned
            for name, owned in fresh.rows.items()
        }
        shared = dict(zip(sorted(saved.keys() - names), header["shared"], strict=True))
        shared = {name: shared.get(_SHARED + name, own) for name, own in fresh.shared.items()}
        solver.restore(_beside(fresh, State(rows, shared)))
        if self._group.process == 0:
            _log.info(f"Resuming after iteration {len(header['history'])}, from {self._chosen.path}.")
        return header["history"], header["converged"] and header["tol"] <= self._options.tol

    def save(self, solver: Solver, history: list[dict[str, Any]], converged: bool) -> None:
        """Start to write a copy of the solver's state, once the last one is on the disk."""
        began = time.perf_counter()
        self.wait()
        state = _on_host(solver.state())
        rows = [state.rows[name] for name in sorted(state.rows)]
        self._images = snapshot(rows, self._n_parity, self._group.n_procs, self._images)
        header = self._identity | {
            "layout": _layout(state),
            "shared": [np.array(state.shared[name]) for name in sorted(state.shared)],
            "history": list(history),
            "converged": converged,
            "tol": self._options.tol,
        }

        arguments = self.folder, len(history), header, self._images, self._n_parity, self._newest
        self._saving = self._executor.submit(write_checkpoint, *arguments, self._writers or self._group)
        if self._writers is None:
            self.wait()
        self.held_seconds += time.perf_counter() - began

    @property
    def has_failed(self) -> bool:
        """Whether this process knows yet that the save in the background went wrong. Not collective."""
        return self._saving is not None and self._saving.done() and self._saving.exception() is not None

    def wait(self) -> None:
        """Wait for the save in the background, and raise its error."""
        try:
            if self._saving is not None:
                self._newest = [self._saving.result()]
        except InputError as error:
            comfort = "".join(f" The last checkpoint, {path.name}, is unharmed." for path in self._newest)
            raise InputError(f"{error}{comfort}") from None


def _on_host(state: State) -> State:
    rows = {name: replace(own, values=on_host(own.values)) for name, own in state.rows.items()}
    return State(rows, {name: on_host(array) for name, array in state.shared.items()})


def _beside(fresh: State, saved: State) -> State:
    """Return a saved state with each array on the device where the solver keeps it."""
    rows = {name: replace(own, values=beside(fresh.rows[name].values, own.values)) for name, own in saved.rows.items()}
    return State(rows, {name: beside(fresh.shared[name], array) for name, array in saved.shared.items()})


def _layout(state: State) -> dict[str, str]:
    rows = {name: f"{(rows.n_rows, *rows.values.shape[1:])} {rows.values.dtype}" for name, rows in state.rows.items()}
    return rows | {_SHARED + name: str(np.shape(array)) for name, array in state.shared.items()}


@contextmanager
def checkpoints_in(folder: Path, n_parity: int, options: FitOptions, group: Group) -> Iterator[Checkpoints]:
    """Lock the folder and refuse checkpoints of other options. Leaving waits for the last save. Collective."""
    with ExitStack() as stack:
        with group.together():
            if group.process == 0:
                stack.enter_context(folders.locked(folder))
        executor = stack.enter_context(ThreadPoolExecutor(1))  # whatever happens, it ends before the lock does
        checkpoints = Checkpoints(folder, n_parity, options, group, executor)
        yield checkpoints
        checkpoints.wait()
