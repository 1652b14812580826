"""What makes two runs one fit: the options that define its mathematics, and its data."""

import dataclasses
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from hpc_tensor.entries import Entries
from hpc_tensor.kernels.arrays import on_host
from hpc_tensor.options import FitOptions, flag
from hpc_tensor.tensor import SparseTensor

_MAY_CHANGE = ("iters", "tol", "outliers")
_BLOCK_ENTRIES = 2**14
_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)  # odd, so multiplying loses no bit


def describe_options(options: FitOptions) -> dict[str, Any]:
    """Return the kind of fit and each option as a JSON value. Arrays stand in as digests."""
    fields = [field for field in dataclasses.fields(options) if field.name not in _MAY_CHANGE]
    values = {field.name: _described(getattr(options, field.name)) for field in fields}
    return {"kind": options.checkpoint_kind, "values": values}


def _described(value: Any) -> Any:
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, list | tuple) and all(isinstance(item, str | int | float) for item in value):
        return ",".join(map(str, value))
    return str(value) if isinstance(value, Path) else f"arrays with digest {digest(value)[:16]}"


def option_differences(saved: dict[str, Any], options: FitOptions) -> list[str]:
    """Return a phrase for each way in which `options` differ from a saved description."""
    now = describe_options(options)
    if saved["kind"] != now["kind"]:
        return [f"the kind of fit was {saved['kind']} and is now {now['kind']}"]
    then = {field.name: field.default for field in dataclasses.fields(options)} | saved["values"]
    return [
        f"{flag(name)} was {_shown(then[name])} and is now {_shown(value)}"
        for name, value in now["values"].items()
        if value != then[name]
    ]


def _shown(value: Any) -> str:
    return "not given" if value is None else str(value)


def describe_data(tensor: SparseTensor) -> dict[str, Any]:
    """Return a fingerprint that is the same however the entries are ordered or shared out. Collective."""
    sums = tensor.group.allgather(_sum_of_hashes(tensor.entries))
    return {
        "shape": " x ".join(map(str, tensor.shape)),
        "nnz": tensor.nnz,
        "ids": digest([axis.to_tree() for axis in tensor.schema.axes]),
        "entries": f"{sum(sums) % 2**64:016x}",
    }


def data_differences(saved: dict[str, Any], now: dict[str, Any]) -> list[str]:
    """Return a phrase for the plainest way in which two fingerprints differ, if they do."""
    phrases = {
        "shape": f"the data's shape was {saved['shape']} and is now {now['shape']}",
        "nnz": f"the data had {saved['nnz']:,} entries and now has {now['nnz']:,}",
        "ids": "the data has other modes, ids, time bins or index bases",
        "entries": "the data has other cells, values, weights or times, or is read in another way",
    }
    return [phrase for name, phrase in phrases.items() if saved[name] != now[name]][:1]


def _sum_of_hashes(entries: Entries) -> int:
    total = 0
    for start in range(0, len(entries), _BLOCK_ENTRIES):
        block = entries.take(slice(start, start + _BLOCK_ENTRIES))
        numbers = [array.astype(np.float64).view(np.uint64) for array in (block.values, *block.extras.values())]
        hashes = np.ones(len(block), np.uint64)
        for words in *numbers, *block.columns, np.zeros(1, np.uint64):  # the last round only mixes
            hashes ^= words
            hashes ^= hashes >> np.uint64(32)
            hashes *= _MULTIPLIER
        total += int((hashes ^ (hashes >> np.uint64(29))).sum())
    return total


def digest(item: Any) -> str:
    """Return a hash of a tree of arrays and plain values."""
    match item:
        case dict():
            return digest(sorted(item.items()))
        case list() | tuple():
            content: Any = " ".join(map(digest, item)).encode()
        case np.ndarray() if item.dtype.kind in "OT":
            content = repr(item.tolist()).encode()
        case np.ndarray():
            flat = np.ascontiguousarray(item).reshape(-1).view(np.uint8)
            content = f"{item.dtype} {item.shape} {xxhash.xxh3_128_hexdigest(flat.data)}".encode()
        case None | str() | int() | float() | np.generic():
            content = str(item).encode()
        case _:
            return digest(np.asarray(on_host(item)))
    return xxhash.xxh3_128_hexdigest(content)
