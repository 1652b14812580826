from pathlib import Path
from typing import Annotated, Any

from hpc_tensor.api.federate import OPTION_GROUPS, PARTY, federate
from hpc_tensor.cli.arguments import Json, Word, with_options
from hpc_tensor.cli.output import say, show
from hpc_tensor.errors import InputError
from hpc_tensor.parallel.group import world

Files = Annotated[list[Path], Word("DATA...", "A file for each party, or one name with {party} in it.")]


@with_options(*OPTION_GROUPS)
def main(files: Files, as_json: Json = False, **options: Any) -> None:
    """Fit each party's ratings with the help of masked, noisy sums of the others'. Each process is one party."""
    group = world()
    if len(files) != group.n_procs and not (len(files) == 1 and PARTY in str(files[0])):
        raise InputError(
            f"There are {len(files)} file(s) for {group.n_procs} process(es). Start one process for each party's file, "
            f"or give one name with {PARTY} in it."
        )
    if options["out"] is None:
        raise InputError(f"federate spends a privacy budget, so keep its models: give --out model{PARTY}.h5.")
    model = federate(files[group.process % len(files)], comm=group.comm, **options)
    # The launcher joins everyone's output, so a party's own figures are only in its model file.
    show(model.summary["federation"] | {"notices": []}, as_json)
    say(f"Saved {options['out']}.")
