"""The rounds of a federated fit, and each party's own record of them.

This is the only code in which parties speak: verdicts, digests of the agreed settings, counts of rounds, public
keys, masked sums, and sums that all have seen already.
"""

import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from hpc_tensor.driver.stopping import Listener
from hpc_tensor.errors import InputError, Stopped
from hpc_tensor.io.atomic import replacing
from hpc_tensor.io.hdf5 import in_memory, open_tree, write_tree
from hpc_tensor.parallel.group import Group
from hpc_tensor.permissions import PRIVATE
from hpc_tensor.solvers.federation.masking import MaskedSums
from hpc_tensor.solvers.federation.options import FederateOptions
from hpc_tensor.solvers.federation.party import SENSITIVITY, Party, solved
from hpc_tensor.solvers.federation.privacy import Budget

_VERSION = 1
# Stored key -> attribute of Record. The keys are part of the file format.
_STORED_KEYS = {
    "identity": "identity",
    "spent": "spent",
    "done": "done",
    "total": "total",
    "own": "own",
    "sent": "sent",
}


class Parties:
    """The processes, each with a file for what goes wrong in private."""

    def __init__(self, group: Group, error_file: Path | None) -> None:
        self.group, self._error_file = group, error_file

    @contextmanager
    def privately(self) -> Iterator[None]:
        """Surround a party's own work. A message may quote its data, so the others learn only that it failed."""
        failure = None
        try:
            yield
        except Exception as error:
            failure = error
            text = str(error) if isinstance(error, InputError) else traceback.format_exc()
            if self._error_file is not None:
                with suppress(InputError), replacing(self._error_file, PRIVATE) as temporary:
                    temporary.write_text(text + "\n")
        if True in (failed := self.group.allgather(failure is not None)):
            where = "the exception's __context__" if self._error_file is None else "its --out with .error.txt added"
            refusal = InputError(f"Party {failed.index(True)} cannot go on. The reason is private: it is in {where}.")
            refusal.__context__, refusal.__suppress_context__ = failure, True  # or a traceback would print it
            raise refusal


@dataclass
class Record:
    """What a party keeps between rounds. With noise, the equations are means over the rounds; else the latest."""

    identity: str  # a digest of the settings and of the party's data, which never travels
    spent: int = 0  # rounds that were begun. One counts before anything is sent, in case the job then dies
    done: int = 0
    total: Any = 0.0  # all the parties' equations
    own: Any = 0.0
    sent: Any = None  # this party's contribution to a round that it has not seen finished

    @classmethod
    def read(cls, path: Path | None, identity: str) -> "Record":
        if path is None or not path.exists():
            return cls(identity)
        with open_tree(path, "federation", _VERSION) as (_, tree):
            record = cls(**{name: in_memory(tree[key]) for key, name in _STORED_KEYS.items()})
        if record.identity != identity:
            raise InputError(
                f"{path}: is the checkpoint of other data, ids or options. Repeat the first command to resume it. "
                "A fresh start in another folder spends a whole new budget."
            )
        return record

    @staticmethod
    def read_identity(path: Path | None) -> str | None:
        if path is None or not path.exists():
            return None
        with open_tree(path, "federation", _VERSION) as (_, tree):
            return str(in_memory(tree["identity"]))

    def write(self, path: Path | None) -> None:
        if path is not None:
            write_tree(
                path, "federation", _VERSION, {key: getattr(self, name) for key, name in _STORED_KEYS.items()}, PRIVATE
            )


class Rounds:
    """Every method is collective but `rows`."""

    def __init__(
        self,
        parties: Parties,
        party: Party,
        options: FederateOptions,
        budget: Budget,
        record: Record,
        path: Path | None,
    ) -> None:
        self._parties, self._party, self._options, self._path = parties, party, options, path
        self.record, self._noise = record, budget.deviation("shared rows", SENSITIVITY)
        self._catch_up()

    def _catch_up(self) -> None:
        """A job may have died when only some parties had written a round down."""
        record, group = self.record, self._parties.group
        spent, done, has_sent = zip(*group.allgather((record.spent, record.done, record.sent is not None)), strict=True)
        for party in range(group.n_procs):
            if done[party] + has_sent[party] < max(done):
                raise InputError(f"The checkpoint of party {party} is missing or older than the others'. Restore it.")
        record.spent = max(spent)
        if min(done) < max(done):
            total = group.broadcast(record.total, done.index(max(done)))
            with self._parties.privately():
                if record.done < max(done):
                    self._finish(total)

    def run(self, listener: Listener) -> None:
        record, parties, options = self.record, self._parties, self._options
        # With noise, the grid is coarse enough to hide the gaps between floating-point numbers.
        sums = MaskedSums(parties.group, 32 if options.no_noise else 12)
        while record.spent < options.iters:
            with parties.privately():
                rows = self.rows(with_own=True) if record.done else self._party.start()
                record.spent, record.sent = record.spent + 1, self._party.contribution(rows)
                record.write(self._path)
            total = sums.sum(record.sent)
            with parties.privately():
                self._finish(self._blended(record.total, total))
            if self._path and any(parties.group.allgather(listener.signal > 0)) and record.spent < options.iters:
                raise Stopped(f"Stopped after round {record.spent} of {options.iters}. Run it again to carry on.")
        if record.done == 0:
            raise InputError("The budget went on rounds that were cut short. A fresh start spends a whole new one.")

    def rows(self, with_own: bool) -> np.ndarray:
        """Return the shared rows that all parties' equations give, or only the other parties'."""
        record, n_parties = self.record, self._parties.group.n_procs - (not with_own)
        packed = record.total if with_own else record.total - record.own
        return solved(packed, self._options.reg, self._noise**2 * n_parties / record.done)

    def _blended(self, old: Any, new: np.ndarray) -> np.ndarray:
        return new if self._options.no_noise else old + (new - old) / (self.record.done + 1)

    def _finish(self, total: np.ndarray) -> None:
        record = self.record
        record.total, record.own, record.sent = total, self._blended(record.own, record.sent), None
        record.done += 1
        record.write(self._path)
