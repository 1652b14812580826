"""Learning from other parties' ratings of shared users, without seeing them."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np

from hpc_tensor.api.couple import couple
from hpc_tensor.api.data import NewDataOptions, ReadOptions, as_tensor, group_for
from hpc_tensor.api.model import Model
from hpc_tensor.api.sources import Source
from hpc_tensor.driver.identity import describe_data, digest
from hpc_tensor.driver.rounds import Parties, Record, Rounds
from hpc_tensor.driver.stopping import listening
from hpc_tensor.entries import Entries, index_dtype
from hpc_tensor.errors import InputError
from hpc_tensor.io.atomic import check_output
from hpc_tensor.io.checkpoint_folder import locked
from hpc_tensor.io.id_lists import parse_id_lines
from hpc_tensor.io.indexed import remove_id_maps
from hpc_tensor.io.sources import is_path
from hpc_tensor.io.text import check_model_name
from hpc_tensor.limits import require_memory
from hpc_tensor.notices import collect_notices, issue_notices
from hpc_tensor.options import flag, option, split_keywords
from hpc_tensor.parallel.group import Group, group_of, world
from hpc_tensor.parallel.runtime import RuntimeOptions, start
from hpc_tensor.schema.ids import id_array, id_texts
from hpc_tensor.schema.labels import LabelAxis
from hpc_tensor.solvers.coupling.linking import every_id
from hpc_tensor.solvers.extremes import ExtremeOptions, bound_influence
from hpc_tensor.solvers.federation.options import FederateOptions
from hpc_tensor.solvers.federation.party import Party
from hpc_tensor.solvers.federation.privacy import Budget
from hpc_tensor.tensor import SparseTensor

PARTY = "{party}"


@dataclass(frozen=True, kw_only=True)
class PartyOptions(ExtremeOptions):
    """In a path, {party} stands for the number of the process, from 0."""

    shared: Path | Sequence[Any] | None = option(None, "File of the agreed ids, one on each line. Required.")
    share: str | int = option("1", "The mode that those ids belong to.")
    out: Path | None = option(None, "Each party's model file, with {party} in its name.")
    checkpoint: Path | None = option(None, "Each party's folder, with {party} in its name. The same command resumes.")
    threads: int = option(1, "Threads a party.", low=1, high=1024)
    device: str = option("cpu", "Where the kernels run.", choices=("cpu",))


class PartyModel(Model):
    """One party's model. `summary["federation"]`, `shared_ids` and `shared_rows` are the same for every party."""

    shared_ids: np.ndarray
    shared_rows: np.ndarray


OPTION_GROUPS = FederateOptions, PartyOptions, NewDataOptions


def federate(data: Any, *, comm: Any = None, **options: Any) -> PartyModel:
    """Return this party's model of its own ratings, helped by private sums of the others'. Collective.

    Each process, of all or of `comm`, is a party, and `data` is its own. `shared` is the agreed ids or their file,
    and `range` the lowest and highest possible rating. The keywords are the options of `hpc-tensor federate`.
    """
    group = world() if comm is None else group_of(comm)
    with group.together():
        agreed, own, reading = split_keywords(options, *OPTION_GROUPS)
        _check_setup(own, reading, group)
        ids = _shared_ids(own.shared, group)
    if len(set(group.allgather(settings := digest([agreed.keywords(), ids, own.checkpoint is None])))) > 1:
        raise InputError("The parties differ in their shared ids, options or use of --checkpoint. Make them the same.")
    data, out, folder, shared = (_of_party(item, group) for item in (data, own.out, own.checkpoint, own.shared))
    parties, budget = Parties(group, out and out.with_name(f"{out.name}.error.txt")), Budget(agreed)
    path = folder and folder / "rounds.h5"
    with ExitStack() as stack:
        stack.enter_context(collect_notices())  # they may quote a party's data, so they stay in its model's summary
        listener = stack.enter_context(listening(can_save=folder is not None))
        runtime = stack.enter_context(start(Group(), RuntimeOptions(threads=own.threads)))
        with group.together():  # these messages name files, and quote no data
            if out is not None:
                check_model_name(out)
                check_output(out, [item for item in (data, shared) if isinstance(item, Path)])
            if folder is not None:
                stack.enter_context(locked(folder))
        with parties.privately():
            tensor = _own_ratings(data, reading, own.threads)
            mode = tensor.schema.mode(own.share)

            def compute_identity(ratings: SparseTensor) -> str:
                return digest([settings, group.n_procs, group.process, mode, describe_data(ratings)])

            if tensor.schema.unmapped_axes and Record.read_identity(path) == compute_identity(remove_id_maps(tensor)):
                tensor = remove_id_maps(tensor)  # release 0.1.0 began this fit
            # The rounds clip the ratings as read: to bound them too would let one rating decide about others.
            bound_influence(tensor, own, own.threads)  # only to refuse an unusable scale before any budget is spent
            entries, shape = _of_shared(tensor, mode, ids)
            require_memory(sum(shape) * (agreed.rank + 2) ** 2 * 64, "The rows' equations", "Lower --rank.")
            party = Party(entries, shape, agreed, budget, runtime)
            record = Record.read(path, compute_identity(tensor))
        rounds, resumed_from = Rounds(parties, party, agreed, budget, record, path), record.spent
        rounds.run(listener)
        public = {"parties": group.n_procs, "shared_ids": len(ids), "rank": agreed.rank, "iterations": record.done}
        public |= {"rounds_spent": record.spent, "resumed_from": resumed_from or None}
        public |= {"epsilon": budget.epsilon(record.spent), "delta": agreed.delta}
        with parties.privately():
            # What follows stays here, so it may use the ratings as they are.
            others = Source((ids, rounds.rows(with_own=False)), name="other parties", kind="numbers", share=[mode])
            how = {"seed": agreed.seed, "threads": own.threads, "keep_extremes": own.keep_extremes}
            fitted = couple(tensor, others, **how)
            model = PartyModel(fitted.parameters, fitted.schema, fitted.summary | {"federation": public})
            model.shared_ids, model.shared_rows = ids, rounds.rows(with_own=True)
            if out is not None:
                model.save(out)
    if agreed.no_noise:
        issue_notices(["With --no-noise, each party learns the exact sum of the others' equations."])
    return model


def _check_setup(own: PartyOptions, reading: NewDataOptions, group: Group) -> None:
    if not (find_spec("cryptography") and find_spec("dp_accounting")):
        raise InputError("federate needs cryptography and dp-accounting. Run: pip install 'hpc-tensor[federated]'")
    if group.n_procs < 2:
        raise InputError("federate needs a process for each party, and two or more. Start it with mpiexec -n PARTIES.")
    reading.refuse(["weight", "time", "time_format"], "federate", "each rating counts once")
    for name in "out", "checkpoint":
        if (path := getattr(own, name)) is not None and PARTY not in str(path):
            raise InputError(f"{flag(name)} is {path}, which every party would write. Put {PARTY} in its name.")


def _of_party(item: Any, group: Group) -> Any:
    return Path(str(item).replace(PARTY, str(group.process))) if is_path(item) else item


def _shared_ids(shared: Any, group: Group) -> np.ndarray:
    """Return the agreed ids in an order that does not depend on how each party lists them."""
    if is_path(path := _of_party(shared, group)):
        try:
            shared = parse_id_lines(path.read_text("utf-8-sig"))
        except (OSError, ValueError) as error:
            raise InputError(f"{path}: cannot be read as a list of ids: {error}.") from None
    if shared is None or len(shared) == 0:
        raise InputError("--shared needs a file of the ids that the parties agreed on, one on each line.")
    return id_array(sorted(set(id_texts(shared))))


def _own_ratings(data: Any, reading: NewDataOptions, threads: int) -> SparseTensor:
    if not is_path(data) and group_for(data).n_procs > 1:
        raise InputError("The tensor is spread over the parties. Give each party's own data, or the name of its file.")
    tensor = as_tensor(data, ReadOptions(**reading.keywords()), threads, Group())
    if len(tensor.shape) != 2 or (tensor.schema.columns and "value" not in tensor.schema.roles):
        raise InputError(f"{tensor.source}: federate fits a matrix of ratings. Give two --modes and a --value.")
    return tensor


def _of_shared(tensor: SparseTensor, mode: int, ids: np.ndarray) -> tuple[Entries, tuple[int, int]]:
    """Return the ratings of the shared ids, numbered by the agreed list. Other ratings take no part in a round."""
    axis, columns = tensor.schema.axes[mode], tensor.entries.columns
    every_id(axis.extended(ids), "--shared")  # the model gets a row for each: refuse now, before any budget is spent
    places = LabelAxis(axis.name, ids).indices(every_id(axis, tensor.source))[columns[mode]]
    if not (kept := places >= 0).any():
        raise InputError(
            f"{tensor.source}: none of its {axis.name} ids, such as {axis.ids(columns[mode][:1]).tolist()}, is in "
            f"--shared, which has {ids[:1].tolist()}. No budget was spent. Check --share, and the spelling of the ids."
        )
    own = places[kept].astype(index_dtype(len(ids))), columns[1 - mode][kept]
    return Entries(own, tensor.entries.values[kept]), (len(ids), tensor.shape[1 - mode])
