"""Handing a model on to other tools."""

from collections.abc import Sequence
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import Any

from hpc_tensor.api.model_lock import with_read_lock
from hpc_tensor.errors import InputError
from hpc_tensor.io.atomic import check_output, replacing
from hpc_tensor.io.core_exports import as_train, as_tucker
from hpc_tensor.io.exports import FORMATS, as_cp, export_format, export_model, exported_files
from hpc_tensor.io.text import check_model_name
from hpc_tensor.models.fitted import Fitted
from hpc_tensor.options import Options, option


@dataclass(frozen=True, kw_only=True)
class ExportOptions(Options):
    format: str | None = option(None, "Format to write. Default: by the suffix.", choices=FORMATS)


def export(model: Fitted, out: Path, options: ExportOptions, inputs: Sequence[Path] = ()) -> list[Path]:
    """Write the model in another format, and return the files that this made. Not collective."""
    format = export_format(out, options.format)
    files = exported_files(out, format, model)
    for path in files if format != "splatt" or out.is_dir() else ():
        check_output(path, inputs)
    export_model(model, out, format)
    return files


def report(model: Fitted, out: Path, source: Path | None = None) -> None:
    """Write the model's web page, whole or not at all. `source` is the model's file. Not collective."""
    from hpc_tensor.report.page import page

    check_output(out, [source] if source else [])
    # A link is followed, so what it leads to must be a page too.
    if {out.suffix.lower(), out.resolve().suffix.lower()} - {".html", ".htm"}:
        raise InputError(f"{out}: is not a web page. Give the report a name that ends in .html.")
    with replacing(out) as temporary:
        temporary.write_text(page(model, source.name if source else ""), "utf-8", "backslashreplace")


def _installed(package: str) -> Any:
    try:
        return import_module(package)
    except ImportError:
        raise InputError(f"This needs {package}, which cannot be imported. Run `pip install {package}`.") from None


class Exporting(Fitted):
    @with_read_lock
    def save(self, path: str | Path) -> None:
        """Write the model file, whole or not at all. Not collective."""
        from hpc_tensor.io.model_file import write_model

        check_output(Path(path))
        check_model_name(Path(path))
        write_model(Path(path), self)

    @with_read_lock
    def export(self, path: str | Path, format: str | None = None) -> list[Path]:
        """Write CSV or Parquet with ids, `.npz`, Tensor Toolbox text (`.txt`) or a folder of SPLATT's files."""
        return export(self, Path(path), ExportOptions(format=format))

    @with_read_lock
    def report(self, path: str | Path) -> None:
        """Write one self-contained `.html` page of the fit and of the components. Not collective."""
        report(self, Path(path))

    @with_read_lock
    def to_pyttb(self) -> Any:
        """Return a `pyttb.ktensor` or `ttensor`. A rating model's biases and mean are further components, unclipped."""
        if self.form.kind == "tt":
            raise InputError("pyttb has no tensor train. Use to_tensorly(), or the arrays in .cores.")
        if self.form.kind == "tucker":
            pyttb, (core, factors) = _installed("pyttb"), as_tucker(self)
            return pyttb.ttensor(pyttb.tensor(core), factors)
        weights, factors = as_cp(self)
        return _installed("pyttb").ktensor(factors, weights)

    @with_read_lock
    def to_tensorly(self) -> Any:
        """Return a TensorLy `CPTensor`, `TuckerTensor` or `TTTensor` in the active backend, as `to_pyttb` does."""
        tensorly, is_tucker = _installed("tensorly"), self.form.kind == "tucker"
        if self.form.kind == "tt":
            return tensorly.tt_tensor.TTTensor(list(map(tensorly.tensor, as_train(self))))
        weights, factors = as_tucker(self) if is_tucker else as_cp(self)
        kind = tensorly.tucker_tensor.TuckerTensor if is_tucker else tensorly.cp_tensor.CPTensor
        return kind((tensorly.tensor(weights), list(map(tensorly.tensor, factors))))
