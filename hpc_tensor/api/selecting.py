"""Choosing a rank and a model by fitting at each rank in turn."""

import itertools
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from hpc_tensor.api import complete, cp, tucker
from hpc_tensor.api.data import ReadOptions, as_tensor
from hpc_tensor.api.fitting import Job
from hpc_tensor.api.model import Model
from hpc_tensor.driver.checkpoints import has_legacy_checkpoint
from hpc_tensor.driver.options import DriverOptions
from hpc_tensor.driver.stopping import listening
from hpc_tensor.errors import InputError
from hpc_tensor.io.indexed import remove_id_maps
from hpc_tensor.kernels.cpu.threads import Threads
from hpc_tensor.limits import MAX_RANK
from hpc_tensor.models.cp import CP, sum_of_products
from hpc_tensor.models.influence import drop_extremes
from hpc_tensor.notices import collect_notices, issue_notices
from hpc_tensor.options import option, split_keywords
from hpc_tensor.parallel.runtime import RuntimeOptions, default_threads
from hpc_tensor.solvers.extremes import ExtremeOptions, bound_influence
from hpc_tensor.solvers.holdout import HoldoutOptions, split
from hpc_tensor.solvers.selection.consistency import MOST_CORE_CELLS, Consistency
from hpc_tensor.solvers.selection.rules import Choice, Row, choose, choose_by_holdout, is_exhausted
from hpc_tensor.tensor import SparseTensor

_MOST_LEVELS = 21  # of a rating scale
_MOST_FITTED_CELLS = 2**11  # of the core of a Tucker completion
_PATIENCE = 3  # ranks without a lower held-out error


@dataclass(frozen=True, kw_only=True)
class SelectOptions(ExtremeOptions, HoldoutOptions):
    max_rank: int = option(
        12, "Highest rank to try. The sweep stops sooner once it gains no more.", low=1, high=MAX_RANK
    )
    absent: str = option(
        "auto",
        "An absent entry is zero, as for cp, or unknown, as for complete. auto: unknown for ratings or --holdout.",
        choices=("auto", "zero", "unknown"),
    )
    starts: int = option(3, "Starts at each rank; the first carries on from the rank before.", low=1, high=1000)
    nonneg: bool = option(False, "Keep every factor at zero or above.")
    iters: int = option(150, "Most iterations of each fit.", low=1)
    seed: int = option(0, "Seed of the random numbers.", low=0, high=2**62)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.absent == "zero" and self.holdout is not None:
            raise InputError("--holdout is for ratings, whose absent entries are unknown. Leave out it or --absent.")


OPTION_GROUPS = SelectOptions, ReadOptions, RuntimeOptions, DriverOptions


def select(data: Any, *, progress: Callable[[Row], None] | None = None, **options: Any) -> dict[str, Any]:
    """Return the `rank` and `model` ("cp" or "tucker") that suit the data, the `reason`, and a row for all `ranks`.

    Collective. The keywords are the options of `hpc-tensor select`. `progress` is called with each rank's row.
    """
    own, reading, running, pacing = split_keywords(options, *OPTION_GROUPS)
    if running.device != "cpu":
        raise InputError("select runs on the CPU only. Give --device cpu.")
    with ExitStack() as stack:
        stack.enter_context(listening(can_save=pacing.checkpoint is not None))  # one clock for all the fits
        tensor = as_tensor(data, reading, threads=running.threads)
        if tensor.nnz == 0:
            raise InputError(f"{tensor.source}: has no entries, so there is nothing to fit.")
        threads = stack.enter_context(Threads(running.threads or default_threads(tensor.group)))
        sweep, notices = _Sweep(own, running, pacing, threads, progress), []
        is_ratings = own.absent == "unknown" or own.holdout is not None
        is_ratings |= own.absent == "auto" and tensor.has_missing_cells
        if own.absent == "auto" and not is_ratings and (is_ratings := _looks_rated(tensor)):
            notices.append("The values look like ratings, so absent entries count as unknown. See --absent.")
        first_directory = pacing.checkpoint and Path(pacing.checkpoint, "complete-1-1" if is_ratings else "cp-1")
        if is_legacy := has_legacy_checkpoint(first_directory, tensor.group):
            tensor = remove_id_maps(tensor)
        if is_ratings:
            tensor = bound_influence(tensor, own, running.threads, is_legacy)
        elif own.keep_extremes:
            raise InputError("--keep-extremes is for ratings. Leave it out, or give --absent unknown.")
        notices[:0] = tensor.facts.get("notices", ())
        choice = sweep.ratings(tensor) if is_ratings else sweep.decompositions(tensor)
    if sweep.stopped:
        notices.append(f"Stopped by {sweep.stopped} at rank {len(sweep.rows)}. With --checkpoint, it can carry on.")
    elif choice.rank == own.max_rank and choice.model == "cp":
        notices.append("The rank chosen is the highest that was tried. Raise --max-rank.")
    issue_notices(notices)
    facts = {"shape": list(tensor.shape), "nnz": tensor.nnz, "absent": "unknown" if is_ratings else "zero"}
    return facts | choice._asdict() | {"ranks": sweep.rows, "notices": notices}


def _looks_rated(tensor: SparseTensor) -> bool:
    """Ratings leave most cells out, and take a few values, of which the commonest is not the lowest as in counts."""
    levels, counts = np.unique(tensor.entries.values, return_counts=True)
    shares = tensor.group.allgather((levels[: _MOST_LEVELS + 1], counts[: _MOST_LEVELS + 1]))
    levels, counts = map(np.concatenate, zip(*shares, strict=True))
    levels, which = np.unique(levels, return_inverse=True)
    is_sparse = tensor.nnz < np.prod(tensor.shape, dtype=float) / 2
    return bool(is_sparse and 2 < len(levels) <= _MOST_LEVELS and np.bincount(which, counts).argmax() > 0)


class _Sweep:
    """Every method is collective."""

    def __init__(
        self, own: SelectOptions, running: RuntimeOptions, pacing: DriverOptions, threads: Threads, progress: Any
    ) -> None:
        self._own, self._running, self._pacing, self._threads, self._progress = own, running, pacing, threads, progress
        self.rows: list[Row] = []
        self.stopped: str | None = None

    def _fit(self, job: Job, name: str, tensor: SparseTensor, **options: Any) -> Model:
        """Each fit has a checkpoint folder of its own, from which a finished one comes straight back."""
        folder = self._pacing.checkpoint and Path(self._pacing.checkpoint, name)
        shared = self._running.keywords() | replace(self._pacing, checkpoint=folder).keywords()
        shared |= {"keep_extremes": True} if job is complete.JOB else {}  # its influence was bounded before the split
        with collect_notices():  # those of a trial fit do not apply to the choice
            model = job.run(tensor, {"iters": self._own.iters, "seed": self._own.seed} | shared | options, None)
        self.stopped = self.stopped or model.summary["stopped"]
        return model

    def _ranks(self) -> Iterator[int]:
        return itertools.takewhile(lambda rank: rank == 1 or not self.stopped, range(1, self._own.max_rank + 1))

    def _add(self, row: Row) -> None:
        self.rows.append(row)
        if self._progress:
            self._progress(row)

    def _widened(self, model: Model | None) -> list[np.ndarray] | None:
        """Return a model's factors and one more column of like size, in which any that were zero are random too."""
        if model is None or not all(factor.any() for factor in model.factors):
            return None
        rng, start = np.random.default_rng([self._own.seed, model.rank]), []
        for factor in model.factors:
            start.append(rng.normal(factor.mean(), factor.std(), (len(factor), model.rank + 1)))
            np.copyto(start[-1][:, :-1], factor, where=factor.any(axis=0))
        return start

    def decompositions(self, tensor: SparseTensor) -> Choice:
        own, model, is_matrix = self._own, None, len(tensor.shape) == 2
        consistency = None if is_matrix else Consistency(tensor, self._threads)
        # A matrix's free factors can be turned any way, and all its starts reach one fit.
        starts = 1 if is_matrix and not own.nonneg else own.starts
        for rank in self._ranks():
            how = {"starts": starts, "nonneg": own.nonneg, "tol": 1e-7, "accelerate": "momentum"}
            model = self._fit(cp.JOB, f"cp-{rank}", tensor, rank=rank, init=self._widened(model), **how)
            checks = {"consistency": consistency and consistency(CP(model.factors, model.weights))}
            self._add({"rank": rank, "fit": model.fit} | checks | {"stability": model.summary.get("stability")})
            if is_exhausted([(1 - row["fit"]) ** 2 for row in self.rows], tensor.shape):
                break
        del consistency
        fits = [] if is_matrix or own.nonneg or self.stopped else self._tucker_fits(tensor)
        for row, fit in itertools.zip_longest(self.rows, fits):
            row["tucker_fit"] = fit
        return choose(self.rows, tensor.shape)

    def _tucker_fits(self, tensor: SparseTensor) -> list[float]:
        """Return Tucker's fit at each rank, from the leading corners of one core, whose slices are by size."""
        most = max(row["rank"] for row in self.rows if row["rank"] ** len(tensor.shape) <= MOST_CORE_CELLS)
        model = self._fit(tucker.JOB, f"tucker-{most}", tensor, rank=most, tol=1e-6)
        shares = (vars(model.parameters)["core"] / model.summary["norm"]) ** 2
        kept = [shares[(slice(rank),) * shares.ndim].sum() for rank in range(1, most + 1)]
        return [1 - float(np.sqrt(max(1 - share, 0))) for share in kept]

    def ratings(self, tensor: SparseTensor) -> Choice:
        own, group, model, squares = self._own, tensor.group, None, []
        train, test = split(tensor, own.holdout or 0.1, own.holdout_by, own.seed, self._threads)
        test = drop_extremes(test)
        cells = [column.astype(np.int64) for column in test.entries.columns]

        def mean(terms: np.ndarray) -> Any:
            return group.allreduce(np.atleast_1d(terms.sum(axis=-1))) / test.nnz

        for rank in self._ranks():
            how = {"rank": rank} | ({"nonneg": True} if own.nonneg else {})
            inits = [self._widened(model)] + [None] * (own.starts - 1)
            fits = [
                self._fit(complete.JOB, f"complete-{rank}-{n + 1}", train, seed=own.seed + n, init=init, **how)
                for n, init in enumerate(inits)
            ]
            best = int(np.argmin([fit.summary["loss"] for fit in fits]))
            model = fits[best]
            squares.append((model.parameters.predict(cells) - test.values) ** 2)
            # Factors of ratings are seldom unique, so the starts are compared by what their factors predict.
            parts = np.array([sum_of_products(fit.factors, cells, np.ones(rank)) for fit in fits])
            sizes = np.sqrt(mean(parts * parts)) + np.finfo(np.float32).tiny
            cosines = np.delete(mean(parts * parts[best]) / sizes / sizes[best], best)
            stability = float(cosines.mean()) if len(cosines) else None
            self._add({"rank": rank, "holdout_rmse": float(mean(squares[-1])[0] ** 0.5), "stability": stability})
            lowest = int(np.argmin([row["holdout_rmse"] for row in self.rows]))
            if rank > lowest + _PATIENCE:
                break

        def excess(these: np.ndarray, those: np.ndarray) -> np.ndarray:
            """Return by how many standard errors the mean of some squared errors is above that of others."""
            over = these - those
            return mean(over) / np.sqrt(np.maximum(mean(over * over) - mean(over) ** 2, 1e-300) / test.nnz)

        choice = choose_by_holdout(self.rows, excess(np.array(squares), squares[lowest]))
        n_modes = len(tensor.shape)
        if n_modes == 2 or own.nonneg or self.stopped:
            return choice
        for row in self.rows[1 : lowest + 1]:  # Tucker needs no more columns than CP, and at rank 1 is CP
            if row["rank"] ** n_modes <= _MOST_FITTED_CELLS:
                model = self._fit(complete.JOB, f"tucker-{row['rank']}", train, model="tucker", rank=row["rank"])
                errors = (model.parameters.predict(cells) - test.values) ** 2
                row["tucker_holdout_rmse"] = rmse = float(mean(errors)[0] ** 0.5)
                if excess(errors, squares[lowest])[0] < -2:
                    squares[lowest] = errors
                    why = f"Tucker's held-out RMSE, {rmse:.4g}, is over two standard errors below CP's best."
                    choice = Choice(row["rank"], "tucker", why)
        return choice
