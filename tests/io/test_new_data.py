import numpy as np
import pytest

import hpc_tensor as ht
from hpc_tensor.api.data import NewDataOptions, read_against
from hpc_tensor.schema.matching import MissingMode
from hpc_tensor.schema.schema import Schema


def found(new, schema):
    """Return the rows of indices, and the values, of all processes."""
    columns = [column for column in new.indices(schema) if column is not None]
    gathered = lambda array: np.concatenate(new.group.allgather(array)).tolist()  # noqa: E731
    return gathered(np.stack(columns, axis=1)), None if new.values is None else gathered(new.values)


@pytest.fixture
def schema(saved):
    path = saved("train.csv", "user,item,rating,when / 42,tea,4,31/01/2024 / 7,jam,2,01/03/2024")
    return Schema.from_tree(ht.read(path, modes="user,item,when:month", value="rating").schema.to_tree())


@pytest.mark.parametrize(
    "content, values",
    [
        ("WHEN;Item;user;rating / 01/02/2024;tea;42;1 / 2030-01-01;rye;7;2", [1, 2]),
        ("user,item,when / 42,tea,2024-02-01 / 7,rye,2030-01-01", None),
        ("42,tea,1,2024-02-01 / 7,rye,2,2030-01-01", [1, 2]),
        ("42,tea,1706745600 / 7,rye,1906745600", None),
    ],
)
def test_new_data_falls_into_the_same_ids_and_bins(saved, schema, content, values):
    assert found(read_against(saved("new.csv", content), schema), schema) == ([[1, 1, 1], [0, -1, 2]], values)


@pytest.mark.mpi
def test_extending_keeps_the_old_indices(saved, schema):
    new = read_against(saved("new.csv", "user,item,when / zed,tea,2020-01-01 / 42,oat,2024-05-02"), schema)
    longer = new.extend(schema)
    assert (schema.shape, longer.shape) == ((2, 2, 3), (3, 3, 5))
    assert found(new, longer)[0] == [[2, 1, 0], [1, 2, 4]]
    assert found(new, schema)[0] == [[-1, 1, 0], [1, -1, 2]]


def test_some_modes_can_be_read_alone(saved, schema):
    for content in ("tea / green tea / jam", "item / tea / green tea / jam"):
        assert found(read_against(saved("new.txt", content), schema, modes=[1]), schema)[0] == [[1], [-1], [0]]
    with pytest.raises(MissingMode, match="'when'"):
        read_against(saved("new.csv", "user,item / 7,tea"), schema)


@pytest.mark.mpi
def test_a_file_without_index_0_is_not_shifted(saved):
    schema = ht.read(saved("train.tns", "0 1 1 / 2 2 1")).schema
    assert found(read_against(saved("new.tns", "1 2 5 / 3 1 6"), schema), schema) == ([[1, 1], [-1, 0]], [5, 6])
    assert found(read_against(saved("new.tns", "2 2 / 1 1"), schema), schema) == ([[2, 1], [1, 0]], None)
    assert found(read_against(saved("new.csv", "2,2,5"), schema), schema) == ([[2, 1]], [5])
    stated = NewDataOptions(index_base=1)
    assert found(read_against(saved("new.tns", "1 2 5"), schema, stated), schema) == ([[0, 1]], [5])
    assert found(read_against(np.array([[0, 5.0]]), schema), schema) == ([[0, 1]], [5])
    assert found(read_against(saved("new.txt", "1 / 2 / 2"), schema, modes=[1]), schema)[0] == [[0], [1], [1]]


def test_cycles_are_read_back_from_a_converted_table(saved, shared_path):
    path = saved("train.csv", "user,when / ann,2024-01-31T18:30 / bob,2024-02-03T07:00")
    schema = ht.read(path, modes=(modes := "user,when:hour,when:weekday")).schema
    ht.convert(path, shared_path / "new.csv", modes=modes)
    assert found(read_against(shared_path / "new.csv", schema), schema)[0] == [[0, 18, 2], [1, 7, 5]]
    with pytest.raises(ht.InputError, match=r"new\.csv:2"):
        read_against(saved("new.csv", "user,when / ann,18"), schema)


def test_an_array_of_events_is_not_taken_for_a_matrix_in_silence():
    events = np.c_[np.arange(20) % 7, np.arange(20) % 5, np.full(20, 4.5)]
    assert "looks like rows of events" in ht.read(events).facts["notices"][0]
    assert not ht.read(events + 0.5).facts and not ht.read(events.T).facts
    assert len(read_against(events, Schema.of_indices((20, 3)))) == np.count_nonzero(events)
    with pytest.raises(ht.InputError, match="looks like rows of events"):
        read_against(events, Schema.of_indices((7, 5)))
