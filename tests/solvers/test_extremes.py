"""Values of extreme size: each fit gives the scaled result or one clear message."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import hpc_tensor as ht
from tests.helpers import random_entries

pytestmark = pytest.mark.filterwarnings("error", "ignore::hpc_tensor.NoticeWarning")
SHAPE = (40, 30, 4)
QUICK = {"rank": 3, "iters": 3, "tol": 0, "threads": 1}


def stars(nnz=600):
    coords, values = random_entries(SHAPE, nnz)
    return coords, np.clip(np.round(values + coords[:, 1] % 4), 1, 5)


@pytest.mark.parametrize("scale", [1e-310, 1e-250, 1e100])
@pytest.mark.parametrize("options", [{"reg": 0.1}, {"nonneg": True}, {"ridge": "1=0.1"}, {"loss": "huber"}])
def test_a_decomposition_scales_with_its_values(options, scale):
    coords, values = stars()
    usual, scaled = (ht.cp(ht.SparseTensor(coords, values * size), **QUICK, **options) for size in (1, scale))
    assert_allclose(scaled.predict(coords) / scale, usual.predict(coords), atol=1e-6)


@pytest.mark.parametrize("scale", [1e-310, 1e-250])
@pytest.mark.parametrize("penalty", ["ridge", "l1"])
def test_a_penalty_that_dwarfs_the_values_is_refused(penalty, scale):
    coords, values = stars()
    with pytest.raises(ht.InputError, match=f"--{penalty} is so strong"):
        ht.cp(ht.SparseTensor(coords, values * scale), **QUICK, **{penalty: 0.1})


@pytest.mark.parametrize("options", [{"holdout": 0.2}, {"model": "tucker"}])
def test_ratings_scale_within_their_limits_and_are_refused_beyond(options):
    coords, values = stars()
    usual = ht.complete(ht.SparseTensor(coords, values), **QUICK, **options).predict(coords)
    for scale in 1e-30, 1e29:
        model = ht.complete(ht.SparseTensor(coords, values * scale), **QUICK, **options)
        assert_allclose(model.predict(coords) / scale, usual, atol=1e-6)
    for scale, remedy in (1e-250, "up"), (1e160, "down"):
        with pytest.raises(ht.InputError, match=f"Scale them {remedy}"):
            ht.complete(ht.SparseTensor(coords, values * scale), **QUICK, **options)
