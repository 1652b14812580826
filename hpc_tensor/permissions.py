"""Who may read some data, so that no file made from it is readable by more users."""

import functools
import os
import stat
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from hpc_tensor.errors import InputError


@dataclass(frozen=True)
class Readers:
    """The users besides a file's owner who may read it: everyone, the members of one group, or nobody."""

    is_public: bool = True
    group_id: int | None = None

    def intersect(self, other: "Readers") -> "Readers":
        if self.is_public or other.is_public:
            return other if self.is_public else self
        return self if self == other else PRIVATE

    def restrict_mode(self, file_mode: int, group_id: int) -> int:
        """Return `file_mode` without the bits that would admit other users to a file of the group `group_id`."""
        if self.is_public:
            return file_mode
        return file_mode & ~(stat.S_IRWXO | (0 if group_id == self.group_id else stat.S_IRWXG))


PUBLIC, PRIVATE = Readers(), Readers(is_public=False)


def intersect_readers(readers: Iterable[Readers]) -> Readers:
    return functools.reduce(Readers.intersect, readers, PUBLIC)


def get_readers(path: Path) -> Readers:
    """Return who may read a file, or a directory and all of the files in it that are not hidden."""
    try:
        members = [member for member in path.rglob("[!._]*") if member.exists()] if path.is_dir() else []
        return intersect_readers(_to_readers(member.stat()) for member in (path, *members))
    except OSError as error:
        raise InputError(f"{path}: cannot be read: {error.strerror}. Check the name and permissions.") from None


def _to_readers(status: os.stat_result) -> Readers:
    group_bit, other_bit = (
        (stat.S_IXGRP, stat.S_IXOTH) if stat.S_ISDIR(status.st_mode) else (stat.S_IRGRP, stat.S_IROTH)
    )
    if not status.st_mode & group_bit:
        return PRIVATE
    return PUBLIC if status.st_mode & other_bit else Readers(False, status.st_gid)
