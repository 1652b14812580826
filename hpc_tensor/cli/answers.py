"""What the commands that use a model share: opening it, and laying out their answers."""

from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any

import numpy as np

from hpc_tensor.api.model import Model, load
from hpc_tensor.api.recommending import Lists, Ranked
from hpc_tensor.cli.arguments import Flag
from hpc_tensor.cli.output import print_notices, show
from hpc_tensor.io.atomic import check_output
from hpc_tensor.parallel.group import Group, world
from hpc_tensor.permissions import Readers, get_readers, intersect_readers
from hpc_tensor.schema.axes import Axis
from hpc_tensor.schema.ids import Ids

Out = Annotated[Path | None, Flag("Table to write: .csv, .tsv or .parquet. Default: standard output.")]


def opened(path: Path, out: Path | None, *inputs: Path | None) -> Model:
    """Load a model, once `out` is known to be writable and to be none of the inputs. Collective.

    The readers of its schema are those who may read both the model and the `inputs`.
    """
    with world().together():
        if out is not None and world().process == 0:
            check_output(out, [path, *filter(None, inputs)])
        model = load(path)
        # A missing input is reported when it is read.
        readers = intersect_readers(get_readers(source) for source in inputs if source and source.exists())
    model.schema = model.schema.restrict_readers(readers)
    return model


def share_of(index: np.ndarray) -> np.ndarray:
    return np.array_split(index, world().n_procs)[world().process]


def columns_of(lists: Lists, names: tuple[str, str], owners: np.ndarray, axis: Axis) -> dict[str, Any]:
    """Return the table of lists that belong to the ids `owners` and hold ids of `axis`."""
    whose, what = Ids(owners, lists.owners), Ids.of(axis, lists.items)
    return {names[0]: whose, "position": lists.positions, names[1]: what, "score": lists.scores}


def ranked_columns(ranked: Ranked, names: tuple[str, str], owner: Any) -> dict[str, Any]:
    owners, positions = np.full(len(ranked), str(owner), object), np.arange(1, len(ranked) + 1)
    return {names[0]: owners, "position": positions, names[1]: ranked.ids, "score": ranked.scores}


def write_tables(tables: Iterable[dict[str, Any]], out: Path | None, group: Group, readers: Readers) -> int:
    """Write each process's tables in turn as one, and return its rows. Collective over `group`."""
    from hpc_tensor.io.table_writer import table_writer

    n_rows = 0
    with table_writer(out, group, readers=readers) as write:
        for table in tables:
            write(table)
            n_rows += len(next(iter(table.values())))
    return sum(group.allgather(n_rows))


def write_lists(tables: list[dict[str, Any]], out: Path | None, readers: Readers) -> int:
    """Write tables that every process has, once. Collective."""
    return write_tables(tables if world().process == 0 else [], out, world(), readers)


def report(result: dict[str, Any], out: Path | None, as_json: bool) -> None:
    """Print the result, unless standard output has had the table."""
    if out is None and not as_json:
        print_notices(result)
    else:
        show(result | ({} if out is None else {"out": str(out)}), as_json)
