"""Converting data between formats."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from hpc_tensor.api.data import ReadOptions, as_tensor, group_for
from hpc_tensor.io.atomic import check_output
from hpc_tensor.io.reading import merged
from hpc_tensor.io.sources import is_path
from hpc_tensor.io.writing import FORMATS, ONE_A_CELL, TABLES, Stream, list_output_paths, tensor_format, write_tensor
from hpc_tensor.kernels.cpu.threads import Threads
from hpc_tensor.notices import collect_notices, issue_notices
from hpc_tensor.options import Options, option, split_keywords
from hpc_tensor.parallel.group import Group


@dataclass(frozen=True, kw_only=True)
class WriteOptions(Options):
    format: str | None = option(None, "Format to write. Default: by the suffix.", choices=FORMATS)


@dataclass(frozen=True, kw_only=True)
class ThreadOptions(Options):
    threads: int | None = option(None, "Threads a process. Default: its share of the cores.", low=1, high=1024)


def check_outputs(paths: list[Path], data: Any, group: Group) -> None:
    """Collective."""
    with group.together():
        for path in paths if group.process == 0 else ():
            check_output(path, [Path(data)] if is_path(data) else [])


def convert(data: Any, out: str | Path, **options: Any) -> dict[str, Any]:
    """Write anything that `read` takes in the format of `out`'s suffix, and return a summary. Collective."""
    writing, reading, running = split_keywords(options, WriteOptions, ReadOptions, ThreadOptions)
    out, group = Path(out), group_for(data)
    format = tensor_format(out, writing.format)
    check_outputs([out], data, group)
    tensor = as_tensor(data, reading, running.threads)
    paths = list_output_paths(out, format, tensor.schema)
    check_outputs(paths[1:], data, group)
    notices = list(tensor.facts.get("notices", ()))
    if format in ("npy", "tensor"):
        tensor.check_no_missing_cells(f"the dense format {format}")
    elif tensor.has_missing_cells and format != "hdf5":
        notices.append(
            "The missing cells were left out. Fit the file with `complete`: a decomposition counts them as 0."
        )
    if format in ONE_A_CELL and reading.duplicates is None:
        tensor = merged(tensor, "sum", Threads())
        if tensor.facts["duplicates"]:
            notices.append(
                "This format takes a cell once, so repeats were summed. For ratings, give --duplicates mean."
            )
    entries = tensor.entries
    if format not in ("hdf5", *TABLES) and "weight" in entries.extras:
        entries = replace(entries, values=entries.values * entries.extras["weight"].astype(float))
    if format not in ("hdf5", *TABLES) and (reading.weight or reading.half_life or "weight" in entries.extras):
        notices.append("This format has no weights, so they were multiplied into the values.")
    with collect_notices() as writing_notices:
        nnz = write_tensor(
            out, format, Stream(tensor.schema, lambda: [entries], entries, tensor.facts.get("missing_cells", 0)), group
        )
    issue_notices(notices := notices + writing_notices)
    files = list(map(str, paths))
    return {"shape": list(tensor.shape), "nnz": nnz, **tensor.facts, "files": files, "notices": notices}
