"""CSV, TSV and `::` tables.

A block goes to the first parser that can take it: our kernel (plain rows of a large file), Arrow (regular rows),
or Python's csv module, which also finds the line of a row for a message.
"""

import functools
import itertools
import re
from collections.abc import Iterator, Sequence

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from hpc_tensor.errors import InputError
from hpc_tensor.io.arrow import text_array, to_arrow
from hpc_tensor.io.columns import Collectors, Wanted, has_blank, tightened
from hpc_tensor.io.layout import (
    SEPARATOR,
    Layout,
    encloses_rows,
    header_names,
    is_comment,
    is_well_quoted,
    records,
    uses_quotes,
    with_one_character,
)
from hpc_tensor.io.pipeline import pipeline
from hpc_tensor.io.text import Block, Ledger, Text
from hpc_tensor.parallel.group import Group

KERNEL_BYTES = 2**23  # below this, Arrow has finished before a kernel could be loaded


class DelimitedTable:
    format = "csv"

    def __init__(self, text: Text, layout: Layout, trusts_quotes: bool = False) -> None:
        """With `trusts_quotes`, a well-formed quoted field is read even if its lines look like rows."""
        self._trusts_quotes = trusts_quotes
        self.source, self.header, self.n_columns = str(text.path), layout.header, layout.n_columns
        self.delimiter: str | None = layout.delimiter
        self.notices = [layout.notice] if layout.notice else []
        self._text, self._layout, self._ledger = text, layout, Ledger(text)
        text.delimiter = layout.delimiter if uses_quotes(layout.delimiter, layout.allows_quotes) else None

    def read(self, columns: Collectors, group: Group, n_threads: int) -> None:
        wanted, n_bytes = list(columns), self._text.path.stat().st_size
        self._ledger = Ledger(self._text)
        positions = sorted({want.position for want in wanted})
        use_kernel = n_bytes > KERNEL_BYTES and len(positions) == len(wanted) and self.delimiter != " "

        def parse(block: Block) -> tuple[Block, list[pa.Array]]:
            plain = use_kernel and self._parse_plain(block, wanted)
            fields = plain or self._parse_regular(block, positions)
            parsed = fields and [tightened(fields[position], kind) for position, kind in wanted]
            if not parsed or (not plain and any(map(has_blank, parsed))) or self._repeats_header(parsed, wanted):
                rows = [fields for _, fields in self._rows(block)]
                parsed = [tightened(self._column(block, rows, position), kind) for position, kind in wanted]
            return block, parsed

        def keep(n: int, result: tuple[Block, list[pa.Array]]) -> None:
            block, chunk = result[0], result[1][n]
            columns[wanted[n]].append(chunk, int(1.25 * len(chunk) * n_bytes / group.n_procs / len(block.data)))
            if n == 0:
                self._ledger.add(block, len(chunk))

        blocks = self._text.blocks(*self._text.share(self._layout.start, group))
        with group.together():
            pipeline(blocks, parse, [functools.partial(keep, n) for n in range(len(wanted))], n_threads)

    def _parse_plain(self, block: Block, wanted: Sequence[Wanted]) -> dict[int, pa.Array] | None:
        from hpc_tensor.kernels.cpu import fields

        kinds, quoted = [fields.SKIP] * self.n_columns, self._text.delimiter is not None
        for position, kind in wanted:
            kinds[position] = {"number": fields.NUMBER, "time": fields.TIME}.get(kind, fields.TEXT)
        data = block.data if quoted else block.data.replace(self._layout.delimiter.encode(), SEPARATOR.encode())
        split = fields.split_plain_rows(data, self._layout.delimiter if quoted else SEPARATOR, quoted, kinds)
        found = {}
        for (position, _), (array, *text) in zip(sorted(wanted), split or (), strict=False):
            if not text:
                found[position] = to_arrow(array.view("M8[us]") if array.dtype.kind == "i" else array)
                continue
            found[position] = pa.StringArray.from_buffers(len(array) - 1, *map(pa.py_buffer, (array, *text)))
            try:
                found[position].validate(full=text[0].max() > 127)
            except pa.ArrowInvalid:  # not UTF-8
                return None
        return found

    def _parse_regular(self, block: Block, positions: list[int]) -> dict[int, pa.Array] | None:
        data, delimiter, quoted = block.data, self._layout.delimiter, self._text.delimiter is not None
        if not quoted:
            data = with_one_character(data.decode(errors="surrogateescape"), delimiter).encode(errors="surrogateescape")
        elif b'"' in data and b' "' in data and re.search(rb'[\n%b] +"' % re.escape(delimiter).encode(), b"\n" + data):
            return None  # Arrow would keep the quotes of such a field
        names = list(map(str, range(self.n_columns)))
        try:
            table = pyarrow.csv.read_csv(
                pa.BufferReader(data),
                pyarrow.csv.ReadOptions(column_names=names, use_threads=False, block_size=len(data) + 1),
                pyarrow.csv.ParseOptions(delimiter=delimiter if quoted else SEPARATOR, quote_char=quoted and '"'),
                pyarrow.csv.ConvertOptions(
                    column_types=dict.fromkeys(names, pa.string()), include_columns=[names[n] for n in positions]
                ),
            )
        except pa.ArrowInvalid:
            return None
        if table.num_rows == 0 or (quoted and b'"' in data and table.num_rows != data.count(b"\n")):
            return None
        return {position: column.chunk(0) for position, column in zip(positions, table.columns, strict=True)}

    def _repeats_header(self, parsed: list[pa.Array], wanted: Sequence[Wanted]) -> bool:
        """Files that were joined end to end have the header again among their rows."""
        if not self.header or any(chunk.type != pa.string() for chunk in parsed):
            return False
        fields = pc.utf8_trim(parsed[-1], " \t#")
        return pc.index(fields, text_array([self.header[wanted[-1].position].strip(" #")])[0]).as_py() >= 0

    def _rows(self, block: Block) -> Iterator[tuple[int, list[str]]]:
        """Yield the line within the block and the fields of each row, leaving out blanks, comments and headers."""
        lines = block.data.decode(errors="surrogateescape").split("\n")
        delimiter = self._layout.delimiter
        for line, end, fields in records(lines, delimiter, self._layout.allows_quotes):
            if end > line + 1 and not is_well_quoted(lines[line:end], delimiter):
                raise InputError(
                    f"{self._text.place(block.offset, line)}: a quote opens a field and swallows the next line. Close "
                    'it, or put the field in quotes and write its own quote as "". If the file never quotes a field, '
                    "give --quotes no."
                )
            if end > line + 1 and not self._trusts_quotes and encloses_rows(lines[line:end], delimiter, self.n_columns):
                raise InputError(
                    f"{self._text.place(block.offset, line)}: a quote opens a field of {end - line} lines that look "
                    "like rows. If they are rows and the quotes are text, give --quotes no; if they are one field, "
                    "give --quotes yes."
                )
            if len(fields) != self.n_columns:
                if is_comment(fields):
                    continue
                n_named = len(list(itertools.dropwhile(lambda name: not name, reversed(self.header or ()))))
                if any(fields[self.n_columns :]) or len(fields) < (n_named or self.n_columns):
                    raise InputError(
                        f"{self._text.place(block.offset, line)}: has {len(fields)} field(s), but the table has "
                        f"{self.n_columns} columns. Correct or remove the row; a field that holds "
                        f"{self._layout.delimiter!r} needs double quotes."
                        + " A comment needs a blank after its #."
                        * fields[0].startswith("#")
                    )
                fields = (fields + [""] * self.n_columns)[: self.n_columns]
            if not self.header or header_names(fields) != self.header:
                yield line, fields

    def _column(self, block: Block, rows: list[list[str]], position: int) -> pa.Array:
        try:
            return text_array([fields[position] for fields in rows])
        except UnicodeEncodeError:
            line = next(
                n for n, fields in self._rows(block) if any("\udc80" <= c <= "\udcff" for c in fields[position])
            )
            raise InputError(
                f"{self._text.place(block.offset, line)}: is not UTF-8 text. Save the file as UTF-8."
            ) from None

    def cell(self, row: int, position: int) -> tuple[str, object]:
        block, row = self._ledger.find(row)
        line, fields = next(itertools.islice(self._rows(block), row, None))
        return self._text.place(block.offset, line), fields[position]
