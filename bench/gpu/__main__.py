"""The GPU's checks and measurements, for a card of 40 GB or more. Each part takes under 5 minutes.

python -m bench.gpu --tensors data/{nell,fibres,rec,uber,tags}.tns --blco cpd64 cpd128 --matrix data/mat.tns
python -m bench.gpu tests sanitizer

Without names, it runs every part whose inputs are given.
"""

import argparse
import sys
import time
from pathlib import Path

import hpc_tensor as ht
from bench.gpu import checks, commands, mttkrp, peers, solvers
from hpc_tensor.kernels.cuda.devices import describe_gpus

# Each part with the argument that it cannot do without.
PARTS = {
    "tests": (checks.run_tests, None),
    "sanitizer": (checks.run_sanitizer, None),
    "mttkrp": (mttkrp.measure_mttkrp, None),
    "cp": (peers.compare_with_blco, "tensors"),
    "implicit": (peers.compare_with_implicit, "matrix"),
    "solvers": (solvers.measure_solvers, None),
    "command": (commands.measure_cp_command, None),
}


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", metavar="PART", help=", ".join(PARTS))
    parser.add_argument("--tensors", nargs="+", type=Path, help="the .tns files of the part cp")
    parser.add_argument("--blco", nargs=2, type=Path, metavar=("CPD64", "CPD128"), help="BLCO's two binaries")
    parser.add_argument("--matrix", type=Path, help="the .tns file of the part implicit")
    parser.add_argument(
        "--nnz", type=int, default=50_000_000, help="entries for mttkrp; solvers takes 2/5 as many, command twice"
    )
    arguments = parser.parse_args()
    for name in arguments.parts:
        if name not in PARTS:
            parser.error(f"{name} is not a part; choose from {', '.join(PARTS)}")
        if (required := PARTS[name][1]) and not getattr(arguments, required):
            parser.error(f"the part {name} needs --{required}")
    return arguments


def main() -> None:
    arguments = parse_arguments()
    try:
        print(describe_gpus()[0], flush=True)
    except ht.InputError as error:
        sys.exit(f"error: {error}")
    for name in arguments.parts or PARTS:
        (run_part, required), start_time = PARTS[name], time.perf_counter()
        if required and not getattr(arguments, required):
            print(f"\nSkipped {name}, which needs --{required}.", flush=True)
            continue
        run_part(arguments)
        print(f"\n{name} took {time.perf_counter() - start_time:.0f} s.", flush=True)


if __name__ == "__main__":
    main()
