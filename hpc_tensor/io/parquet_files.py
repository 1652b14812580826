"""Which Parquet files of a directory make up its table.

A table format keeps the files of old versions beside the current ones, so listing the directory would misread it.
"""

import json
from pathlib import Path
from urllib.parse import unquote

from hpc_tensor.errors import InputError

_DELTA_LOG = "_delta_log"
_METADATA_PATTERNS = {_DELTA_LOG: "Delta Lake", "metadata/*.metadata.json": "Iceberg", ".hoodie": "Hudi"}
# The reader features that leave the rows and the column names of a data file as they are stored.
_PLAIN_DELTA_FEATURES = {"timestampNtz", "vacuumProtocolCheck"}


def list_parquet_files(path: Path) -> list[Path]:
    """Return the data files of a file or a directory, in name order. Names that start with . or _ are skipped."""
    if not path.is_dir():
        return [path]
    members = [
        member
        for member in sorted(path.rglob("*"))
        if all(part[0] not in "._" for part in member.relative_to(path).parts)
    ]
    files = [member for member in members if member.is_file()]
    # A partition, or Iceberg's data directory, belongs to the table above it.
    enclosing = [directory := path.resolve()]
    while ("=" in directory.name or directory.name == "data") and directory != directory.parent:
        enclosing.append(directory := directory.parent)
    for root in (*enclosing, *filter(Path.is_dir, members)):
        for pattern, format_name in _METADATA_PATTERNS.items():
            if not any(root.glob(pattern)):
                continue
            if pattern != _DELTA_LOG or root not in enclosing:
                raise _build_refusal(path, format_name, f"the metadata in {root} is not read")
            current = _replay_delta_log(root, path)
            return [file for file in files if enclosing[0] / file.relative_to(path) in current]
    return files


def _build_refusal(path: Path, format_name: str, cause: str) -> InputError:
    return InputError(
        f"{path}: holds a table in the {format_name} format, whose files may include old versions, and {cause}. "
        "Export its current version as plain Parquet, or read it with that format's library and pass the table."
    )


def _replay_delta_log(root: Path, path: Path) -> set[Path]:
    """Return the data files in the latest version of the Delta Lake table at `root`. `path` names it in messages."""
    commits = sorted((root / _DELTA_LOG).glob("[0-9]" * 20 + ".json"))
    if not commits or int(commits[-1].stem) != len(commits) - 1:
        raise _build_refusal(path, "Delta Lake", "its log lacks some commits")
    files: set[Path] = set()
    for commit in commits:
        try:
            actions = [json.loads(line) for line in commit.read_bytes().splitlines() if line.strip()]
            files -= {root / unquote(action["remove"]["path"]) for action in actions if "remove" in action}
            files |= {root / unquote(action["add"]["path"]) for action in actions if "add" in action}
            protocols = [action["protocol"] for action in actions if "protocol" in action]
            features = {name for protocol in protocols for name in protocol.get("readerFeatures") or ()}
            features |= {"columnMapping" for protocol in protocols if protocol["minReaderVersion"] == 2}
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise _build_refusal(path, "Delta Lake", f"{commit.name} cannot be read ({error})") from None
        if unsupported := features - _PLAIN_DELTA_FEATURES:
            raise _build_refusal(path, "Delta Lake", f"its feature {min(unsupported)} is not supported")
    if missing := [file for file in files if not file.is_file()]:
        raise _build_refusal(path, "Delta Lake", f"its data file {min(missing).name} is not in the directory")
    return files
