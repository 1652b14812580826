"""Pushing the components of a random start apart, so that two do not settle on one and leave another unfound.

After Sharan and Valiant, "Orthogonalized ALS", 2017, but in the first sweep alone. That sweep's last
mode is left as solved, so its loss is that of a model, and no later loss is higher.
"""

import numpy as np

from hpc_tensor.kernels.arrays import on_host
from hpc_tensor.solvers.cp_factors import Factors
from hpc_tensor.solvers.numerics import reciprocal

_SLACK = 1e-4  # added to the cosines' eigenvalues, so that columns which are truly dependent do not blow up


def separate(factors: Factors, mode: int) -> None:
    """Make the columns of a mode that has just been solved nearly orthogonal. Collective.

    Early modes move every column alike. The last but one keeps its heaviest column and takes it out of the lighter
    ones, which finds more planted components; doing so in every mode fits very sparse counts worse.
    """
    n_left = len(factors.modes) - 1 - mode
    if n_left == 0 or not 1 < factors.rank <= factors.modes[mode].n_rows:
        return
    values, vectors = np.linalg.eigh(on_host(factors.cosines[mode]))
    root = vectors * np.sqrt(np.maximum(values, 0) + _SLACK) @ vectors.T
    if n_left == 1:
        order = np.argsort(-on_host(factors.weights), kind="stable")
        root[np.ix_(order, order)] = np.linalg.qr(root[:, order], mode="r")
    factors.transform(mode, reciprocal(factors.lengths[mode])[:, None] * factors.backend.array(np.linalg.inv(root)))
    factors.publish(mode)
