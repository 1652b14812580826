"""Coordinate descent on rows that each have a system of their own, as in completion."""

import numpy as np

from hpc_tensor.kernels.cpu.coordinates import FLOOR
from hpc_tensor.kernels.cpu.jit import kernel
from hpc_tensor.kernels.cpu.row_exact import Parts

RULES = ("free", "nonneg", "multiplicative")
_PASSES = 10


@kernel
def descend_systems(
    parts: Parts, penalties: tuple, rank: int, rule: int, rows: np.ndarray, system: np.ndarray
) -> float:
    """Lower xᵀ (A + diagonal) x − 2 (b + linear)·x + 2 threshold ‖x[:rank]‖₁ for each of `rows`, in place.

    `penalties` is (diagonal, linear, threshold), with an element for each row. The parts of a row sum to the lower
    triangle of [A b; bᵀ c], for which `system` is room. The first `rank` unknowns follow `RULES[rule]`.
    Return the sum of xᵀ A x − 2 b·x + c, which is the squared error.
    """
    (diagonal, linear, thresholds), n, error = penalties, rows.shape[1], 0.0
    for row in range(len(rows)):
        x = rows[row]
        for i in range(n + 1):
            for j in range(i + 1):
                system[i, j] = 0
        for place in range(parts.starts[row], parts.starts[row + 1]):
            packed = parts.packed[parts.order[place]]
            for i in range(n + 1):
                for j in range(i + 1):
                    system[i, j] += packed[i * (i + 1) // 2 + j]
        for i in range(n + 1):
            for j in range(i):
                system[j, i] = system[i, j]
        for _ in range(_PASSES):
            for r in range(n):
                old, x[r] = x[r], 0
                pull, curvature = system[n, r] + linear[row, r], system[r, r] + diagonal[row, r]
                if rule == 2 and r < rank:
                    gain, loss = max(pull, 0.0), max(-pull, 0.0) + thresholds[row] + curvature * old
                    for k in range(n):
                        gain, loss = gain + max(-system[r, k] * x[k], 0.0), loss + max(system[r, k] * x[k], 0.0)
                    x[r] = max(old * gain / loss if loss > 0 else 0.0, FLOOR)
                    continue
                for k in range(n):
                    pull -= system[r, k] * x[k]
                if r < rank:
                    pull = max(pull - thresholds[row], 0.0) + (rule == 0) * min(pull + thresholds[row], 0.0)
                x[r] = pull / curvature if curvature > 0 else 0.0
        error += system[n, n]
        for r in range(n):
            product = -2 * system[n, r]
            for k in range(n):
                product += system[r, k] * x[k]
            error += product * x[r]
    return error
