"""Fitting a target together with other data about the same users or items."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any

from hpc_tensor.api.data import ReadOptions, group_for
from hpc_tensor.api.fitting import Job, OutputOptions
from hpc_tensor.api.model import Model
from hpc_tensor.api.sources import Source, read_linked, sources_in
from hpc_tensor.driver.checkpoints import has_legacy_checkpoint
from hpc_tensor.driver.identity import describe_data, digest
from hpc_tensor.driver.loop import Progress
from hpc_tensor.driver.options import DriverOptions
from hpc_tensor.errors import InputError
from hpc_tensor.io.atomic import check_output
from hpc_tensor.io.sources import get_source_readers, is_path
from hpc_tensor.notices import collect_notices, issue_notices
from hpc_tensor.options import Options, flag, option, split_keywords
from hpc_tensor.parallel.group import Group
from hpc_tensor.parallel.runtime import Runtime, RuntimeOptions, default_threads
from hpc_tensor.permissions import intersect_readers
from hpc_tensor.solvers.coupling.linking import Linked, link
from hpc_tensor.solvers.coupling.options import DATA_SETS, KINDS, MOST_WEIGHT, CoupleOptions, Names
from hpc_tensor.solvers.coupling.solver import Coupled
from hpc_tensor.solvers.extremes import bound_influence
from hpc_tensor.solvers.implicit.options import ImplicitOptions

_ITERATIONS = 100


@dataclass(frozen=True, kw_only=True)
class PlainOptions(Options):
    """How plain data joins. A `Source`, or a table of a TOML file, says this for itself."""

    share: str | Names = option(None, "The modes whose ids mean the same in every file, as user.")
    kind: str | None = option(None, "The target's kind. Default: ratings; implicit with no --value.", choices=DATA_SETS)
    other_kind: str | None = option(None, "The other files' kind. Default: as for the target.", choices=KINDS)
    other_modes: str | Names = option(None, "The other files' --modes, if they differ.")
    other_value: str | int | None = option(None, "The other files' --value, if it differs.")
    separator: str | None = option(None, "With --other-kind tags: what parts several tags in one field.")
    source_weight: float | None = option(
        None, "How much each other file may tell the target. Default: validated.", low=0, high=MOST_WEIGHT
    )
    no_biases: bool = option(False, "Fit the target's ratings with no mean and no biases.")


@dataclass(frozen=True, kw_only=True)
class CoupledOutput(OutputOptions):
    out_others: Path | None = option(None, "Folder for the other data sets' models, each as NAME.h5.")


@dataclass(frozen=True, kw_only=True)
class CoupledOptions(CoupleOptions):
    checkpoint_kind = "coupled"
    sources: str = ""  # their fingerprint, by which a checkpoint knows its fit


class CoupledModel(Model):
    """The target's model. `others` has the model of each other data set, by name."""

    others: dict[str, Model]


OPTION_GROUPS = CoupleOptions, PlainOptions, CoupledOutput, ReadOptions, RuntimeOptions, DriverOptions


def couple(target: Any, *others: Any, progress: Progress | None = None, **options: Any) -> CoupledModel:
    """Fit `target` with the help of other data that shares its modes, and return the target's model. Collective.

    Each argument is anything that `read` takes, or a `Source` with settings of its own. Or give one TOML file.
    The keywords are the options of `hpc-tensor couple`, such as `share`, `rank`, `nonneg` and `out`.
    """
    return Coupling([target, *others], options).fit(progress)


class Coupling:
    """A coupled fit whose data has been read and linked. Every method is collective."""

    def __init__(self, data: Sequence[Any], keywords: dict[str, Any]) -> None:
        options, plain, self._output, reading, self._running, self._pacing = split_keywords(keywords, *OPTION_GROUPS)
        group = self._group = group_for(data[0].data if isinstance(data[0], Source) else data[0])
        with group.together():
            described = _described(data, plain, reading)
            inputs = [Path(item) for item in (*data, *(source.data for source in described)) if is_path(item)]
            if self._output.out is not None and group.process == 0:
                check_output(Path(self._output.out), inputs)
        threads, began = self._running.threads or default_threads(group), time.perf_counter()
        is_legacy = has_legacy_checkpoint(self._pacing.checkpoint, group)
        self._all = [
            read_linked(source, place, group, threads, is_legacy=is_legacy) for place, source in enumerate(described)
        ]
        _name_apart(self._all)
        _screen(self._all, options, threads, is_legacy)
        self._paths = _other_paths(self._all[1:], self._output, inputs, group)
        with group.together():
            self._hub = link(self._all[0], self._all[1:])
        readers = intersect_readers(get_source_readers(source.data, group) for source in described)
        self._hub = self._hub.restrict_readers(readers)
        self._read_seconds = time.perf_counter() - began
        iters = ImplicitOptions().iters if self._all[0].options.kind == "implicit" else _ITERATIONS
        self.options = replace(options, iters=options.iters or iters)

    def fit(self, progress: Progress | None, everywhere: bool = True) -> CoupledModel:
        """Fit and save. Unless `everywhere`, only process 0's models have their rows."""
        (target, *sources), solvers = self._all, []

        def build(_: Any, options: CoupleOptions, runtime: Runtime) -> Coupled:
            solvers.append(Coupled(target, sources, self._hub.shape, options, runtime))
            return solvers[0]

        identity = {"sources": _fingerprint(self._all) if self._pacing.checkpoint else ""}
        passed = self.options.keywords() | self._running.keywords() | self._pacing.keywords() | identity
        with collect_notices() as notices:
            fitted = Job(CoupledOptions, build).run(target.tensor, passed, progress, everywhere)
        model = CoupledModel(fitted.parameters, self._hub, fitted.summary | {"read_seconds": self._read_seconds})
        model.others = {}
        for n, source in enumerate(sources):
            if source.tensor is not None:
                name, facts = str(source.options.name), {"coupled_to": target.options.name}
                model.others[name] = Model(
                    solvers[0].other_models[n], source.tensor.schema.restrict_readers(self._hub.readers), facts
                )
                model.summary["notices"] += [f"{name}: {notice}" for notice in source.tensor.facts.get("notices", ())]
        with self._group.together():
            if self._group.process == 0:
                if self._output.out is not None:
                    model.save(self._output.out)
                for name, path in self._paths.items():
                    model.others[name].save(path)
        issue_notices(dict.fromkeys([*notices, *model.summary["notices"]]))
        return model


def _screen(all_linked: list[Linked], options: CoupleOptions, threads: int, is_legacy: bool) -> None:
    rated = [linked for linked in all_linked if linked.options.kind == "ratings"]
    if options.keep_extremes and not rated:
        raise InputError("--keep-extremes is for ratings, and this fit has none. Leave it out.")
    for linked in rated:
        assert linked.tensor is not None
        linked.tensor = bound_influence(linked.tensor, options, threads, is_legacy)


def _described(data: Sequence[Any], plain: PlainOptions, reading: ReadOptions) -> list[Source]:
    if len(data) == 1 and is_path(data[0]) and Path(data[0]).suffix.lower() == ".toml":
        data = sources_in(Path(data[0]))
    if len(data) < 2:
        raise InputError(
            "couple needs a target and other data. Give two files or more, or a TOML file that lists them."
        )
    is_data_set = plain.other_kind in (None, *DATA_SETS)
    given = {name: value for name, value in reading.keywords().items() if value is not None}
    for_target = given | {"kind": plain.kind, "no_biases": plain.no_biases}
    for_others = (given if is_data_set else {}) | {"kind": plain.other_kind or plain.kind}
    for_others |= {name: getattr(plain, name) for name in ("share", "separator", "source_weight")}
    if plain.other_modes is not None:
        for_others |= {"modes": plain.other_modes, "value": None}
    if plain.other_value is not None:
        for_others["value"] = plain.other_value
    is_plain = [not isinstance(item, Source) for item in data]
    for group in plain, reading:
        for field in fields(group):
            is_shared = group is reading or field.name == "kind"
            is_used = is_plain[0] if field.name == "no_biases" else any(is_plain[not is_shared :])
            if not is_used and getattr(group, field.name) != field.default:
                raise InputError(
                    f"{flag(field.name)} is for plain files. Set it for each source, and leave it out here."
                )
    return [
        Source(item, **(for_others if place else for_target)) if is_plain[place] else item
        for place, item in enumerate(data)
    ]


def _name_apart(all_linked: list[Linked]) -> None:
    taken = set()
    for linked in all_linked:
        while (name := str(linked.options.name)).casefold() in taken:
            linked.options = replace(linked.options, name=f"{name}_")
        taken.add(name.casefold())


def _other_paths(sources: list[Linked], output: CoupledOutput, inputs: list[Path], group: Group) -> dict[str, Path]:
    if output.out_others is None:
        return {}
    names = [str(source.options.name) for source in sources if source.tensor is not None]
    paths = {name: Path(output.out_others) / f"{name}.h5" for name in names}
    with group.together():
        if not paths:
            raise InputError("--out-others needs another data set: tables and graphs have no model. Leave it out.")
        for name, path in paths.items() if group.process == 0 else ():
            if path.name != f"{name}.h5" or (output.out and path.resolve() == Path(output.out).resolve()):
                raise InputError(f"{name}: cannot name a file of its own in {output.out_others}. Rename the source.")
            check_output(path, inputs)
    return paths


def _fingerprint(all_linked: list[Linked]) -> str:
    def contents(linked: Linked) -> Any:
        if linked.tensor is not None:
            return describe_data(linked.tensor)
        matrix = linked.matrix
        return [matrix.indptr, matrix.indices, matrix.data] if hasattr(matrix, "indptr") else matrix

    described = [[own.options.keywords() | {"name": ""}, list(own.modes.items()), contents(own)] for own in all_linked]
    return f"data and settings with digest {digest(described)[:16]}"
