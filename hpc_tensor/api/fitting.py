"""From data and options to a model: the path that every fit takes."""

import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from hpc_tensor.api.data import ReadOptions, as_tensor, group_for
from hpc_tensor.api.model import Model
from hpc_tensor.api.warm_start import load_warm_start
from hpc_tensor.driver.balancing import Rebalancing, can_rebalance
from hpc_tensor.driver.loop import Progress, driving
from hpc_tensor.driver.meter import peak_bytes
from hpc_tensor.driver.options import DriverOptions
from hpc_tensor.errors import InputError
from hpc_tensor.io.atomic import check_output
from hpc_tensor.io.decay import compute_mean_weight
from hpc_tensor.io.indexed import remove_id_maps
from hpc_tensor.io.text import check_model_name
from hpc_tensor.notices import issue_notices
from hpc_tensor.options import FitOptions, Options, option, split_keywords
from hpc_tensor.parallel.runtime import PartitionOptions, Runtime, RuntimeOptions, open_backend, start
from hpc_tensor.solvers.base import Solver
from hpc_tensor.tensor import SparseTensor


@dataclass(frozen=True, kw_only=True)
class OutputOptions(Options):
    out: Path | None = option(None, "Model file to write (HDF5).")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.out is not None:
            check_model_name(Path(self.out))


@dataclass(frozen=True)
class Job:
    """A kind of fit: its options, and how to build its solver as `solver(tensor, options, runtime)`."""

    options: type[FitOptions]
    solver: Callable[[SparseTensor, Any, Runtime], Solver]
    on_gpu: bool = False  # whether the solver can work on a GPU's arrays
    on_grid: bool = False  # whether it places its entries with `place_on_grid`
    by_speed: Callable[[Any], bool] = lambda _: False  # else, whether with these options it shares rows out by speed
    # Checks the entries and reweights them, given the options, the thread count and `Driver.is_legacy`.
    screen: Callable[[SparseTensor, Any, int | None, bool], SparseTensor] | None = None

    @property
    def option_groups(self) -> tuple[type[Options], ...]:
        return (
            self.options,
            OutputOptions,
            ReadOptions,
            RuntimeOptions,
            DriverOptions,
            *[PartitionOptions] * self.on_grid,
        )

    def run(self, data: Any, keywords: dict[str, Any], progress: Progress | None, everywhere: bool = True) -> Model:
        """Fit and save. Collective. Unless `everywhere`, only process 0's model has its rows."""
        options, output, reading, running, pacing, *sharing = split_keywords(keywords, *self.option_groups)
        group = group_for(data)
        inputs = [Path(name) for name in (data, getattr(options, "init", None)) if isinstance(name, str | Path)]
        with group.together():
            if output.out is not None and group.process == 0:
                check_output(Path(output.out), inputs)
        options, warm_start = load_warm_start(options)
        if running.device != "cpu" and not self.on_gpu:
            raise InputError("This kind of fit runs on the CPU only. Leave --device out.")
        backend = open_backend(group, running.device, options.dtype == "float16")
        if backend.half:  # which is a way to gather rows: the solver and its checkpoints are in float32
            options = replace(options, dtype="float32")
        with driving(options, pacing, group) as driver:
            began = time.perf_counter()
            tensor = as_tensor(data, reading, threads=running.threads)
            if tensor.nnz == 0:
                raise InputError(f"{tensor.source}: has no entries, so there is nothing to fit.")
            tensor = remove_id_maps(tensor) if driver.is_legacy else tensor
            if options.is_absent_zero:
                tensor.check_no_missing_cells("a decomposition")
            if warm_start is not None:
                with group.together():
                    options = replace(options, init=warm_start.align_factors(tensor, options.seed))
            read_at = time.perf_counter()
            if not driver.is_legacy:
                driver.accept(tensor)
            tensor = self.screen(tensor, options, running.threads, driver.is_legacy) if self.screen else tensor
            if driver.is_legacy:  # its fingerprint is of the screened entries
                driver.accept(tensor)
            with start(tensor.group, running, backend) as runtime:
                partition = sharing[0].partition if sharing else runtime.partition
                solver = self._build(tensor, options, replace(runtime, partition=partition), pacing)
                times = {"read_seconds": read_at - began, "setup_seconds": time.perf_counter() - read_at}
                run = driver.iterate(solver, progress)
                parts: list[dict[str, Any]] = [tensor.facts, solver.summary(), times, run]
                summary: dict[str, Any] = {
                    "shape": list(tensor.shape),
                    "nnz": tensor.nnz,
                    "rank": options.rank,
                    "n_procs": tensor.group.n_procs,
                    "threads": runtime.threads.count,
                    "device": running.device,
                    **{name: value for part in parts for name, value in part.items()},
                    "notices": [notice for part in parts for notice in part.get("notices", ())],
                }
                if "weight" in tensor.schema.roles and "weight" in tensor.entries.extras:
                    summary["mean_weight"] = compute_mean_weight(tensor)
                driver.leave_if_stopped(summary)
                schema = tensor.schema
                del tensor  # entries that were read here are freed before the factors are gathered
                model = Model(solver.model(everywhere), schema, summary)
            summary["peak_bytes"] = peak_bytes(group)
            with group.together():
                if output.out is not None and group.process == 0:
                    model.save(output.out)
        driver.report_early_stop(summary)
        issue_notices(summary["notices"])
        return model

    def _build(self, tensor: SparseTensor, options: FitOptions, runtime: Runtime, pacing: DriverOptions) -> Solver:
        # Timings differ between runs, and a checkpointed fit is to repeat bit for bit unless the user says so.
        may_move = runtime.partition == "fine" or (runtime.partition == "auto" and pacing.checkpoint is None)
        if not (may_move and (self.on_grid or self.by_speed(options)) and can_rebalance(tensor.nnz, runtime)):
            return self.solver(tensor, options, runtime)
        return Rebalancing(
            lambda speeds: self.solver(tensor, options, replace(runtime, speeds=speeds)), options.iters, runtime.group
        )
