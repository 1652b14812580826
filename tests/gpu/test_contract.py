"""The solvers' contract suite with --device cuda. The emulation takes minutes, so runs it only if asked."""

import os

import pytest

from tests.solvers import test_cp_als, test_implicit
from tests.solvers.completion import test_contract as completion


class OnGPU:
    @pytest.fixture(autouse=True)
    def gpu(self, cupy):
        if hasattr(cupy, "emulation") and not os.environ.get("HPC_TENSOR_EMULATE_ALL"):
            pytest.skip("needs a GPU, or HPC_TENSOR_EMULATE_ALL=1")

    def fit(self, tensor=None, **changes):
        return super().fit(tensor, **{"device": "cuda", **changes})

    @pytest.mark.mpi
    def test_float64_equals_the_cpu(self):
        self.assert_alike(self.fit(), self.fit(device="cpu"))


class TestCP(OnGPU, test_cp_als.TestCP):
    pass


class TestImplicit(OnGPU, test_implicit.TestWeightedALS):
    pass


class TestFixedPenalties(OnGPU, completion.TestFixedPenalties):
    pass


class TestLearntPenalties(OnGPU, completion.TestLearntPenalties):
    pass


class TestGibbs(OnGPU, completion.TestGibbs):
    pass
