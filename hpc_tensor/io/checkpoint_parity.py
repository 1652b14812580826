"""Parity files, from which lost members of a set of files are rebuilt byte for byte.

K parity files make up for any K lost files of the set, themselves included. They hold a Cauchy Reed-Solomon code
of the members, padded with zeros to one length. A set of one has plain copies.
"""

import hashlib
import importlib.util
import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from itertools import zip_longest
from pathlib import Path
from typing import Any, BinaryIO

import xxhash

from hpc_tensor.io.atomic import replace_atomically

Source = Path | memoryview  # a file, or its contents

HAS_CODER = importlib.util.find_spec("pyeclib") is not None  # it has wheels for Linux alone
MOST_MEMBERS = 8  # the coder takes 32 files, parity included

_SLAB_BYTES = 2**15  # of each file at a time: the coder is many times faster while a stripe stays in the cache
_BUFFER_BYTES = 2**18


def checksum(source: Source) -> str:
    """Return a hash of all of a file's bytes."""
    if not isinstance(source, Path):
        return xxhash.xxh3_128_hexdigest(source)
    with source.open("rb", buffering=0) as file:
        return hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()


def release(path: Path) -> None:
    """Free a synced file's pages in the system's cache, where the next one then finds room at once."""
    if hasattr(os, "posix_fadvise"):
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def copy(source: Source, targets: Sequence[Path]) -> None:
    with _writing(targets) as outputs:
        for slab in _slabs(source) if outputs else ():
            for output in outputs:
                output.write(slab)


def protect(members: Sequence[Source], parity: Sequence[Path]) -> None:
    """Write the parity files."""
    if len(members) == 1 or not parity:
        copy(members[0], parity)
        return
    coder = _coder(len(members), len(parity))
    with _writing(parity) as outputs:
        for slabs in _stripes(members):
            for output, fragment in zip(outputs, coder.encode(b"".join(slabs))[len(members) :], strict=True):
                output.write(fragment[-_SLAB_BYTES:])  # without the coder's header, which holds its version


def rebuild(members: Sequence[Path], parity: Sequence[Path], lost: set[Path], sizes: Sequence[int]) -> None:
    """Write the `lost` files again, which are no more than `parity`. `sizes` are the members' bytes."""
    files = [*members, *parity]
    sound = [n for n, path in enumerate(files) if path not in lost][: len(members)]
    missing = [n for n, path in enumerate(members) if path in lost]
    if len(members) == 1:
        copy(files[sound[0]], [path for path in files if path in lost])
        return
    coder = _coder(len(members), len(parity))
    headers = [fragment[:-_SLAB_BYTES] for fragment in coder.encode(bytes(_SLAB_BYTES * len(members)))]
    with _writing([members[n] for n in missing]) as outputs:
        for slabs in _stripes([files[n] for n in sound]):
            stripe = coder.decode([headers[n] + slab for n, slab in zip(sound, slabs, strict=True)])
            for n, output in zip(missing, outputs, strict=True):
                output.write(stripe[n * _SLAB_BYTES : (n + 1) * _SLAB_BYTES][: sizes[n] - output.tell()])
    if lost.intersection(parity):
        protect(members, parity)


def _coder(n_members: int, n_parity: int) -> Any:
    from pyeclib.ec_iface import ECDriver

    return ECDriver(k=n_members, m=n_parity, ec_type="isa_l_rs_cauchy")


def _slabs(source: Source) -> Iterator[bytes | memoryview]:
    if isinstance(source, Path):
        with source.open("rb", _BUFFER_BYTES) as file:
            yield from iter(lambda: file.read(_SLAB_BYTES), b"")
    else:
        yield from (source[start : start + _SLAB_BYTES] for start in range(0, len(source), _SLAB_BYTES))


def _stripes(sources: Sequence[Source]) -> Iterator[list[bytes | memoryview]]:
    """Yield the next slab of every file, until the longest ends."""
    for slabs in zip_longest(*map(_slabs, sources), fillvalue=b""):
        yield [slab if len(slab) == _SLAB_BYTES else bytes(slab).ljust(_SLAB_BYTES, b"\0") for slab in slabs]


@contextmanager
def _writing(paths: Sequence[Path]) -> Iterator[list[BinaryIO]]:
    with ExitStack() as stack:
        temporaries = [stack.enter_context(replace_atomically(path)) for path in paths]
        yield [stack.enter_context(temporary.open("wb", _BUFFER_BYTES)) for temporary in temporaries]
