from pathlib import Path
from typing import Annotated, Any

import numpy as np

from hpc_tensor.api.asking import ThreadOptions
from hpc_tensor.api.data import NewDataOptions
from hpc_tensor.api.model import load
from hpc_tensor.api.serving import SideOptions
from hpc_tensor.cli.arguments import Data, Flag, Json, ModelFile, with_options
from hpc_tensor.cli.output import show
from hpc_tensor.errors import InputError
from hpc_tensor.io.atomic import check_output, lock_output
from hpc_tensor.parallel.group import world

Out = Annotated[Path | None, Flag("Model file to write. Default: MODEL is replaced, whole or not at all.")]


@with_options(SideOptions, NewDataOptions, ThreadOptions)
def main(path: ModelFile, data: Data, out: Out = None, as_json: Json = False, **options: Any) -> None:
    """Add new events to a model without fitting it again. They may bring new users, items and time bins."""
    with world().together():
        if world().process == 0:
            out = out or path
            with lock_output(out):
                model = load(path)
                check_output(out, [data])
                result = model.update(data, cache_mb=0, **options)
                if not all(np.isfinite(factor).all() for factor in model.factors):
                    raise InputError(f"{data}: its values overflow the model, which is unchanged. Check their scale.")
                model.save(out)
            show(result | {"out": str(out)}, as_json)
