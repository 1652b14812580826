from typing import Annotated, Any

import numpy as np

from hpc_tensor.api.asking import ScoringOptions
from hpc_tensor.api.recommending import LengthOptions, all_neighbours, describe_zero_rows
from hpc_tensor.cli.answers import Out, columns_of, opened, ranked_columns, report, share_of, write_lists, write_tables
from hpc_tensor.cli.arguments import Flag, Json, ModelFile, with_options
from hpc_tensor.models.events import ITEM
from hpc_tensor.options import split_keywords
from hpc_tensor.parallel.group import world
from hpc_tensor.parallel.runtime import RuntimeOptions, start

For = Annotated[list[str] | None, Flag("An id; repeatable. Default: every one.", "--for", "ID")]
Mode = Annotated[str | None, Flag("The mode, by name or number from 1. Default: the second, of items.")]
_NAMES = "id", "neighbour"


@with_options(LengthOptions, ScoringOptions)
def main(
    path: ModelFile, ids: For = None, mode: Mode = None, out: Out = None, as_json: Json = False, **options: Any
) -> None:
    """List the nearest rows of a mode, by the cosine between their factors."""
    asked, running = split_keywords(options, LengthOptions, ScoringOptions)
    model = opened(path, out)
    model.served = model.served.on(running.backend(world()))
    which = ITEM if mode is None else model.schema.mode(mode)
    axis, result = model.schema.axes[which], dict[str, Any]()
    if notices := describe_zero_rows(model.served, model.schema, which):
        result["notices"] = notices
    if as_json and out is None:
        names = ids or axis.ids(np.arange(axis.size)).tolist()
        result["lists"] = [{"id": name, **model.similar(name, which, asked.k).to_json()} for name in names]
    elif ids:
        tables = [ranked_columns(model.similar(name, which, asked.k), _NAMES, name) for name in ids]
        result["rows"] = write_lists(tables, out, model.schema.readers)
    else:
        with start(world(), RuntimeOptions(threads=running.threads)) as runtime:
            index = share_of(np.arange(axis.size))
            blocks = all_neighbours(model.served, which, index, asked.k, runtime.threads)
            owners = axis.ids(index)
            each = (columns_of(lists, _NAMES, owners, axis) for lists in blocks)
            result["rows"] = write_tables(each, out, world(), model.schema.readers)
    report(result, out, as_json)
