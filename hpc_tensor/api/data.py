"""Reading data."""

from collections.abc import Collection, Sequence
from typing import Any

from hpc_tensor.io.new_data import NewData as NewData
from hpc_tensor.io.new_data import read_new
from hpc_tensor.io.options import NewDataOptions as NewDataOptions
from hpc_tensor.io.options import ReadOptions as ReadOptions
from hpc_tensor.io.reading import read_source
from hpc_tensor.io.sources import is_path
from hpc_tensor.notices import issue_notices
from hpc_tensor.options import split_keywords
from hpc_tensor.parallel.group import Group, group_of, world
from hpc_tensor.parallel.runtime import RuntimeOptions, default_threads
from hpc_tensor.schema.schema import Schema
from hpc_tensor.tensor import SparseTensor


def read(source: Any, *, comm: Any = None, threads: int | None = None, **options: Any) -> SparseTensor:
    """Return the tensor in a file, a Parquet folder, a pandas or Arrow table, or a dense or sparse array.

    The options are `modes`, `value`, `weight`, `time`, `half_life`, `duplicates`, `index_base`, `time_format`,
    `header`, `decimal` and `quotes`, as on the command line. A file is shared out among all processes, or those of
    `comm`, and the call is collective. Data in memory stays local, unless `comm` makes it one share of a tensor.
    """
    (reading,) = split_keywords(options, ReadOptions)
    threads = RuntimeOptions(threads=threads).threads
    tensor = as_tensor(source, reading, threads, None if comm is None else group_of(comm))
    issue_notices(tensor.facts.get("notices", ()))
    return tensor


def group_for(data: Any) -> Group:
    """Return the processes that hold `data`, or will."""
    if isinstance(data, SparseTensor):
        data.group.check_not_freed()
        return data.group
    return world() if is_path(data) else Group()


def as_tensor(data: Any, options: ReadOptions, threads: int | None = None, group: Group | None = None) -> SparseTensor:
    """Collective."""
    group = group or group_for(data)
    return read_source(data, options, group, threads or default_threads(group))


def read_against(
    data: Any,
    schema: Schema,
    options: NewDataOptions | None = None,
    group: Group | None = None,
    threads: int | None = None,
    modes: Sequence[int] | None = None,
    optional: Collection[int] = (),
) -> NewData:
    """Read new data for a model: all of its modes, or only `modes`, of which `optional` may be absent. Collective."""
    group = group or group_for(data)
    modes = range(len(schema.axes)) if modes is None else modes
    return read_new(
        data, schema, options or NewDataOptions(), modes, optional, group, threads or default_threads(group)
    )
