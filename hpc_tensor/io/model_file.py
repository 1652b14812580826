"""The model file."""

from pathlib import Path

import h5py

from hpc_tensor.errors import InputError
from hpc_tensor.io.hdf5 import in_memory, open_tree, write_tree
from hpc_tensor.io.model_keys import KIND_NAMES, STORED_KINDS
from hpc_tensor.io.text import is_data_name
from hpc_tensor.models.fitted import Fitted
from hpc_tensor.permissions import get_readers
from hpc_tensor.schema.schema import Schema

VERSION = 1


def write_model(path: Path, model: Fitted) -> None:
    kind = KIND_NAMES[type(model.parameters)]
    tree = {
        "kind": kind,
        "model": {key: getattr(model.parameters, name) for key, name in STORED_KINDS[kind].attributes.items()},
        "schema": model.schema.to_tree(),
        "summary": model.summary,
    }
    write_tree(path, "model", VERSION, tree, model.schema.readers)


def read_model(path: Path) -> Fitted:
    if is_data_name(path) and path.is_file() and not h5py.is_hdf5(path):
        raise InputError(f"{path}: is data, where a model is needed. Give the .h5 file that a fit wrote with --out.")
    with open_tree(path, "model", VERSION) as (_, stored):
        tree = in_memory(stored)
    if (kind := STORED_KINDS.get(tree["kind"])) is None:
        raise InputError(f"{path}: holds a {tree['kind']} model, which is new to this version. Upgrade hpc_tensor.")
    parameters = kind.model_class(**{name: tree["model"][key] for key, name in kind.attributes.items()})
    return Fitted(parameters, Schema.from_tree(tree["schema"]).restrict_readers(get_readers(path)), tree["summary"])
