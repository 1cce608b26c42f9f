import math

import pyarrow as pa
import pytest

from ps import DataError
from spark_jobs.columns.decode import Decoder
from spark_jobs.columns.inputs import Input
from spark_jobs.columns.names import alias
from spark_jobs.columns.objects import pickled_rows

FLOATS = pa.list_(pa.float32())
VECTOR = pa.struct(
    {
        "type": pa.int8(),
        "size": pa.int32(),
        "indices": pa.list_(pa.int32()),
        "values": pa.list_(pa.float64()),
    }
)


def dense(*values):
    return {"type": 1, "values": values}


def sparse(size, entries):
    return {"type": 0, "size": size, "indices": list(entries), "values": list(entries.values())}


def decode(batches, kind, skip, role="features"):
    decoder = Decoder({role: Input(("x",), False, "float32", "")}, skip)
    batches = [pa.record_batch({alias(role, 0): pa.array(rows, kind)}) for rows in batches]
    found = list(decoder(batches))
    values = [row for each in found if each.columns for row in each.columns[role].tolist()]
    return values, sum(int((~each.valid).sum()) for each in found)


@pytest.mark.parametrize(
    ("kind", "good", "bad", "message"),
    [
        (pa.float32(), 1, None, "a null"),
        (pa.float32(), 1, math.nan, "nan, which is not a finite number"),
        (FLOATS, [1, 2], None, "a null"),
        (FLOATS, [1, 2], [1, None], r"a row with a null.*\[1.0, None\]"),
        (FLOATS, [1, 2], [1, math.inf], "a row with a null, NaN or infinity"),
        (FLOATS, [1, 2], [1, 2, 3], "a row of length 3, not 2"),
        (FLOATS, [1, 2], [], "a row of length 0, not 2"),
        (pa.list_(FLOATS), [[1, 2], [3, 4]], [[1], [2, 3, 4]], "a row .*differing length"),
        (VECTOR, dense(1, 2), None, "a null"),
        (VECTOR, dense(1, 2), dense(1, 1e300), "a row with a null, NaN or infinity"),
        (VECTOR, dense(1, 2), sparse(3, {0: 1}), "a row of length 3, not 2"),
        (VECTOR, sparse(2, {1: 5}), sparse(2, {0: math.nan}), "a row with a null, NaN"),
    ],
)
def test_an_invalid_row_is_named_or_skipped(kind, good, bad, message):
    batches = [[bad, good, good], [good, bad]]
    with pytest.raises(DataError, match=f"column 'x' holds {message}"):
        decode(batches, kind, skip=False)
    assert decode(batches, kind, skip=True) == (decode([[good] * 3], kind, skip=False)[0], 2)


def test_a_batch_of_nothing_but_nulls():
    assert decode([[None, None], [[1, 2]]], FLOATS, skip=True) == ([[1, 2]], 2)


def test_sparse_vectors_are_filled_in():
    rows = [sparse(3, {2: 5}), dense(1, 2, 3), sparse(3, {}), sparse(3, {0: 1, 1: 4})]
    assert decode([rows], VECTOR, False)[0] == [[0, 0, 5], [1, 2, 3], [0, 0, 0], [1, 4, 0]]


def test_a_negative_weight_is_invalid():
    with pytest.raises(DataError, match=r"-1.0, which is not a finite number of at least 0"):
        decode([[1, -1]], pa.float32(), skip=False, role="weight")


def test_equal_objects_give_equal_bytes_wherever_they_stand():
    """Rows are ordered and fingerprinted by those bytes."""
    rows = pa.array([{"a": ["x", "x"]}, {"a": None}, {"a": ["x", "x"]}])
    first, other, last = (row.tobytes() for row in pickled_rows(rows))
    assert first == last == next(iter(pickled_rows(rows[2:]))).tobytes() != other
