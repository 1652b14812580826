"""How a text table is laid out, from its first lines: the delimiter, the header, and any title above that."""

import collections
import csv
import itertools
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

from hpc_tensor.errors import InputError
from hpc_tensor.io.text import Line, Text
from hpc_tensor.limits import MAX_LINE_BYTES
from hpc_tensor.schema.schema import folded

SEPARATOR = "\x1f"  # stands in for the delimiters that are longer than one character
_DELIMITERS = ("::", "\t", ";", ",", "|", " ")  # of two that fit as well, the earlier is less likely to be data
_HEAD_LINES = 100
_NUMERIC = re.compile(r"(?i)[+-]?[.,]?\d[\d\s.,:/+tze-]*([ap]m|utc)?|[+-]?(nan|inf|infinity)")
_MISSING = ("", "na", "n/a", "#n/a", "null", "none")
_DOUBLED_QUOTE = re.compile(r'\w""|""\w')
_USUAL_NAME = re.compile(r"(user|item|customer|product|movie|artist|track|song|book|tag|mode\d)(id|name)?|[ui]?id")


def with_one_character(lines: str, delimiter: str) -> str:
    """Return the lines with SEPARATOR in place of the delimiter, or of runs of blanks."""
    if delimiter == " ":
        return "\n".join(SEPARATOR.join(line.split()) for line in lines.split("\n"))
    return lines.replace(delimiter, SEPARATOR)


def uses_quotes(delimiter: str, allows_quotes: bool) -> bool:
    return allows_quotes and delimiter not in ("::", " ")


def is_comment(fields: list[str]) -> bool:
    """Return whether a line reads as a comment. `#ai,tea` does not, so it is a row even if its length is wrong."""
    return fields[0].startswith("#") and (len(fields) == 1 or bool(re.match(r"#+(\s|$)", fields[0])))


def records(lines: Iterable[str], delimiter: str, allows_quotes: bool) -> Iterator[tuple[int, int, list[str]]]:
    """Yield the first line, the line after the last (from 0) and the trimmed fields of each row with any text."""
    csv.field_size_limit(max(csv.field_size_limit(), 4 * MAX_LINE_BYTES))
    plain = not uses_quotes(delimiter, allows_quotes)
    reader = csv.reader(
        ((with_one_character(line, delimiter) if plain else line).replace("\r", "") + "\n" for line in lines),
        delimiter=SEPARATOR if plain else delimiter,
        quoting=csv.QUOTE_NONE if plain else csv.QUOTE_MINIMAL,
        skipinitialspace=True,
    )
    first = 0
    for fields in reader:
        if any(trimmed := [field.strip() for field in fields]):
            yield first, reader.line_num, trimmed
        first = reader.line_num


def is_well_quoted(lines: list[str], delimiter: str) -> bool:
    """Return whether each quoted field is closed, and ends where it is."""
    try:
        return bool(
            list(
                csv.reader(
                    (line.rstrip() + "\n" for line in lines), delimiter=delimiter, skipinitialspace=True, strict=True
                )
            )
        )
    except csv.Error:
        return False


def encloses_rows(lines: list[str], delimiter: str, column_count: int) -> bool:
    """Return whether the lines of one quoted record would be rows themselves if their quotes were text.

    Two stray quotes then pair up, and the rows between them become part of one field. A doubled quote inside a
    field shows that the file's writer does quote.
    """
    first, *others = (line.rstrip("\r").split(delimiter) for line in lines)
    if len(first) != column_count or column_count == 1 or any(map(_DOUBLED_QUOTE.search, lines)):
        return False
    others = [fields for fields in others if fields != [""]]
    ends_in_number = bool(_NUMERIC.fullmatch(lines[-1].rpartition(delimiter)[2].strip()))

    def is_like_first(fields: list[str]) -> bool:
        if len(fields) != column_count or delimiter == "\t":
            return len(fields) == column_count
        # Prose has commas too, but a blank follows them, and its parts have no digits where the columns do.
        pairs = list(zip(first, fields, strict=True))
        if any(field.startswith(" ") != expected.startswith(" ") for expected, field in pairs):
            return False
        numeric = [field for expected, field in pairs if _NUMERIC.fullmatch(expected.strip())]
        has_evidence = bool(numeric) or first[0][:1] != '"' or (len(others) > 1 and not ends_in_number)
        return has_evidence and all(_NUMERIC.fullmatch(field.strip()) for field in numeric)

    return 2 * sum(map(is_like_first, others)) >= max(1, len(others))


@dataclass(frozen=True)
class Layout:
    delimiter: str
    header: list[str] | None
    n_columns: int
    start: int  # the byte after the header
    notice: str | None = None
    allows_quotes: bool = True


def find_layout(
    text: Text, names: Sequence[str], has_header: str | bool | None, one_column: bool, allows_quotes: bool
) -> Layout:
    """`names` are columns that a header is expected to hold. With `one_column`, blanks do not split fields."""
    head = list(itertools.islice(text.lines(), _HEAD_LINES))
    delimiters: Sequence[str] = _DELIMITERS[:-1] if one_column else _DELIMITERS
    if head and (stated := re.fullmatch(r'"?sep=([\t -~])"?', head[0].text)):
        delimiters, head = [stated[1]], head[1:]
    splits = {
        delimiter: list(records((line.text for line in head), delimiter, allows_quotes)) for delimiter in delimiters
    }
    if not any(splits.values()):
        raise InputError(f"{text.path}: has no entries. Give a file with one event a row.")
    ranked = sorted(splits, key=lambda delimiter: -_regularity(splits[delimiter], delimiter))
    if names and has_header != "no":
        for delimiter in ranked:
            for n, (_, end, fields) in enumerate(rows := splits[delimiter]):
                if {*map(folded, names)} <= {*map(folded, header_names(fields))}:
                    above = (
                        f"Line {head[first].number} looks like a row, but lies above the header, so it was skipped."
                        for first, _, row in rows[:n]
                        if len(row) == len(fields) > 1 and all(row) and not is_comment(row)
                    )
                    return Layout(
                        delimiter,
                        header_names(fields),
                        len(fields),
                        head[end - 1].end,
                        next(above, None),
                        allows_quotes,
                    )
    return replace(_by_its_looks(head, ranked[0], splits[ranked[0]], has_header), allows_quotes=allows_quotes)


def header_names(fields: list[str]) -> list[str]:
    return [fields[0].lstrip("#").strip(), *fields[1:]]


def _usual_width(rows: list[tuple[int, int, list[str]]]) -> tuple[int, int]:
    """Return the commonest number of fields above 1, and how many rows have it."""
    return (collections.Counter(len(fields) for *_, fields in rows if len(fields) > 1).most_common(1) or [(1, 0)])[0]


def _regularity(rows: list[tuple[int, int, list[str]]], delimiter: str) -> float:
    share = _usual_width(rows)[1] / max(1, len(rows))
    return share * 0.45 if delimiter == " " else share or 0.01 * (delimiter == ",")


def _by_its_looks(
    head: list[Line], delimiter: str, rows: list[tuple[int, int, list[str]]], has_header: str | bool | None
) -> Layout:
    width = _usual_width(rows)[0]
    first_ids = [fields[0] for *_, fields in rows if not fields[0].startswith("#")]
    has_numeric_ids = bool(first_ids) and all(map(_NUMERIC.fullmatch, first_ids))
    while len(rows) > 1 and rows[0][2][0].startswith("#") and (len(rows[0][2]) != width or delimiter == " "):
        has_numbers = [any(map(_NUMERIC.fullmatch, fields)) for *_, fields in (rows[0], rows[-1])]
        is_word_above_numbers = has_numeric_ids and rows[0][2][0][1:2].isalpha()
        if not (is_comment(rows[0][2]) or is_word_above_numbers) and has_numbers[0] >= has_numbers[1]:
            break  # it is like the rows below, and its first id starts with #
        rows = rows[1:]
    full = [
        n for n, (*_, fields) in enumerate(rows) if len(fields) >= width - 1 and sum(map(bool, fields)) >= min(width, 2)
    ]
    if has_header != "no":
        for n in full[:4]:  # a title may have a delimiter or two of its own
            first, end, fields = rows[n]
            if has_header or _is_header(fields, [row for *_, row in rows[n + 1 :] if len(row) >= len(fields)]):
                notice = None if has_header else f"Line {head[first].number} was read as the header (see --header)."
                if len(fields) == width or (
                    not any(fields[width:]) and not any(any(row[len(fields) :]) for *_, row in rows[n + 1 :])
                ):
                    return Layout(delimiter, header_names(fields), len(fields), head[end - 1].end, notice)
            if len(fields) == width and all(fields):
                break
    top, in_doubt = head[rows[0][0]], has_header is None and _could_be_header([fields for *_, fields in rows])
    notice = f"Line {top.number} was read as data. If it is a header, give --header yes." if in_doubt else None
    return Layout(delimiter, None, width, top.offset, notice)


def _could_be_header(rows: list[list[str]]) -> bool:
    """The first row may be pandas' column numbers, or hold words with no digit that never come again."""
    first, *below = rows
    if len(first) > 2 and first == list(map(str, range(len(first)))):
        return True
    return len(first) > 1 and not re.search(r"\d", "".join(first)) and set(first).isdisjoint(itertools.chain(*below))


def _is_header(fields: list[str], below: list[list[str]]) -> bool:
    """A header holds no number, and either stands above a column of numbers or holds a usual name."""
    if any(map(_NUMERIC.fullmatch, fields)):
        return False
    for n, field in enumerate(fields):
        numbers = sum(bool(_NUMERIC.fullmatch(row[n])) for row in below)
        if field.lower() not in _MISSING and 2 * numbers > len(below) and not re.search(r"\d\d", field):
            return True
        is_usual = _USUAL_NAME.fullmatch(folded(field)) and (n == 0 or folded(field).endswith("id"))
        if is_usual and all(row[n] != field for row in below):
            return True
    return False
