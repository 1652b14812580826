"""A list of ids, one on each line."""

import re

from hpc_tensor.io.arrow import FORMULA
from hpc_tensor.schema.ids import WHOLE_FLOAT


def parse_id_lines(text: str) -> list[str]:
    """Return the ids as a column of a CSV file would give them, except that a comma does not end an id."""
    lines = (line.strip() for line in text.splitlines())
    ids = [line[1:-1].replace('""', '"').strip() if re.fullmatch(r'"([^"]|"")*"', line) else line for line in lines]
    ids = [re.sub(f"^'({FORMULA})", r"\1", id) for id in ids if id]
    return [id.removesuffix(".0") for id in ids] if all(re.match(WHOLE_FLOAT, id) for id in ids) else ids
