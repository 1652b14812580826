"""What commands print. Process 0 alone speaks: results on standard output, the rest on standard error."""

import json
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from hpc_tensor.driver.meter import COSTS
from hpc_tensor.io.summaries import as_text, labelled
from hpc_tensor.notices import get_collected_notices
from hpc_tensor.parallel.group import world


def say(text: str) -> None:
    if world().process == 0:
        print(text, file=sys.stderr, flush=True)


def print_notices(result: dict[str, Any]) -> list[str]:
    """Print the `notices` of a result and any others that the command issued, once each, and return them."""
    notices = list(dict.fromkeys([*result.get("notices", ()), *get_collected_notices()]))
    for notice in notices:
        say(f"note: {notice}")
    return notices


def show(result: dict[str, Any], as_json: bool) -> None:
    """Print a result as one JSON object, or as aligned lines. Its `notices` also go to standard error."""
    if notices := print_notices(result):
        result = result | {"notices": notices}
    if world().process > 0:
        return
    if as_json:
        print(json.dumps(result), flush=True)
        return
    lines = labelled(result)
    for name, text in lines.items():
        print(f"{name:<{max(map(len, lines))}}  {text}", flush=True)


@contextmanager
def progress(iters: int) -> Iterator[Callable[[dict[str, Any]], None]]:
    """Yield a reporter of history records: a bar on a terminal, and a line each in a log."""

    def figures(record: dict[str, Any]) -> str:
        return as_text({name: value for name, value in record.items() if name not in ("iteration", *COSTS[1:])})

    if world().process > 0 or not sys.stderr.isatty():
        yield lambda record: say(f"iteration {record['iteration']}/{iters}: {figures(record)}")
        return

    from rich.console import Console
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeRemainingColumn

    columns = BarColumn(), MofNCompleteColumn(), TimeRemainingColumn(), "{task.description}"
    with Progress(*columns, console=Console(stderr=True), transient=True, refresh_per_second=4) as bar:
        task = bar.add_task("reading and setting up", total=iters)
        yield lambda record: bar.update(task, completed=record["iteration"], description=figures(record))
