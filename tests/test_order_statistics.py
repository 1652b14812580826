import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

from hpc_tensor.order_statistics import OrderStatistics
from hpc_tensor.parallel.group import Group


def build_lists(width):
    return st.lists(st.floats(allow_nan=False, allow_infinity=False, width=width), max_size=9)


@pytest.mark.filterwarnings("error")
@given(build_lists(32), build_lists(64))
def test_select_equals_a_sort_of_arrays_of_mixed_types(narrow, wide):
    arrays = np.sort(np.array(narrow, np.float32)), np.sort(np.array(wide, np.float64))
    statistics = OrderStatistics(arrays, Group().allgather)
    assert_array_equal(statistics.select(np.arange(statistics.count)), sorted(narrow + wide))
