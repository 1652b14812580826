from typing import Annotated, Any

import numpy as np

from hpc_tensor.api.asking import DeviceOptions
from hpc_tensor.api.data import NewDataOptions, read_against
from hpc_tensor.api.evaluating import describe_unknown_rows, n_unknown
from hpc_tensor.cli.answers import Out, opened, report, write_tables
from hpc_tensor.cli.arguments import Data, Flag, Json, ModelFile, with_options
from hpc_tensor.options import split_keywords
from hpc_tensor.parallel.group import world
from hpc_tensor.parallel.runtime import RuntimeOptions, start
from hpc_tensor.serving.prediction import predicted

Std = Annotated[bool, Flag("Add each prediction's standard deviation. Needs a Gibbs model.")]


@with_options(NewDataOptions, DeviceOptions)
def main(path: ModelFile, data: Data, out: Out = None, std: Std = False, as_json: Json = False, **options: Any) -> None:
    """Predict the value of each row of DATA, in order. It needs no value column."""
    reading, running = split_keywords(options, NewDataOptions, DeviceOptions)
    model, group = opened(path, out, data), world()
    model.served = model.served.on(running.backend(world()))
    with start(group, RuntimeOptions(threads=running.threads)) as runtime:
        new = read_against(data, model.schema, reading, group, runtime.threads.count)
        indices = new.indices(model.schema)
        deviations = {"std": model.served.std(indices)} if std else {}
        found = {"prediction": predicted(model.served, indices, runtime.threads)} | deviations
    n_rows, unknown = group.allreduce(np.array([len(new), n_unknown(indices)])).tolist()
    result: dict[str, Any] = {"rows": n_rows, "unknown": unknown, "notices": describe_unknown_rows(unknown, n_rows)}
    if as_json and out is None:
        result |= {name: np.concatenate(group.allgather(column)).tolist() for name, column in found.items()}
    else:
        ids = {f"{name}_id" if name in found else name: column for name, column in new.echo(model.schema).items()}
        write_tables([ids | found], out, group, model.schema.readers)
    report(result, out, as_json)
