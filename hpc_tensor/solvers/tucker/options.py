"""The options of a Tucker decomposition."""

from dataclasses import dataclass
from typing import Any

from hpc_tensor.errors import InputError
from hpc_tensor.options import option
from hpc_tensor.solvers.ranks import RankOptions

_STARTS = ("random", "hosvd", "sampled")


@dataclass(frozen=True, kw_only=True)
class TuckerOptions(RankOptions):
    checkpoint_kind = "tucker"
    is_absent_zero = True
    solver: str = option(
        "auto",
        "Find a factor from a Gram matrix (exact) or from the last one (subspace). auto is exact where that is cheap.",
        choices=("auto", "exact", "subspace"),
    )
    init: str | Any = option("random", f"The start: {', '.join(_STARTS)}, or a model file.")
    core_l1: float = option(0.0, "Penalty on the sizes of the core's cells, which makes it sparse.", low=0)
    group_l1: float = option(0.0, "Penalty on the norms of the core's slices, which drops factor columns.", low=0)

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check_start(self.init, _STARTS)
        if self.energy is not None and (self.core_l1 or self.group_l1):
            raise InputError("--core-l1 and --group-l1 shrink the core below what --energy keeps. Give --rank instead.")
