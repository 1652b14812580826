from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

import numpy as np

from hpc_tensor.api.asking import ScoringOptions
from hpc_tensor.api.model import Model
from hpc_tensor.api.recommending import Question, Ranked, RecommendOptions, describe_fallbacks, reasons_text
from hpc_tensor.cli.answers import Out, columns_of, opened, ranked_columns, report, share_of, write_lists, write_tables
from hpc_tensor.cli.arguments import Flag, Json, ModelFile, with_options
from hpc_tensor.errors import InputError
from hpc_tensor.kernels.cpu.threads import Threads
from hpc_tensor.models.events import ITEM, USER
from hpc_tensor.options import split_keywords
from hpc_tensor.parallel.group import world
from hpc_tensor.parallel.runtime import RuntimeOptions, start

For = Annotated[list[str] | None, Flag("A user; repeatable. Default: everyone.", "--for", "ID")]
_NAMES = "user", "item"
_NEWCOMER = "(history)"  # stands for the user whom --for does not name


@with_options(RecommendOptions, ScoringOptions)
def main(path: ModelFile, users: For = None, out: Out = None, as_json: Json = False, **options: Any) -> None:
    """List the best items for some users, for a group, or for everyone."""
    asked, running = split_keywords(options, RecommendOptions, ScoringOptions)
    model = opened(path, out, asked.among, asked.history, asked.seen)
    model.served = model.served.on(running.backend(world()))
    with world().together():
        question = Question(model.served, model.schema, asked, model.summary.get("mean_weight"))
    if users or asked.group is not None or asked.history is not None:
        result = _some(model, question, asked, users or [None], out, as_json)
    elif as_json and out is None:
        result = _some(model, question, asked, model.schema.axes[USER].ids(question.everyone()).tolist(), out, as_json)
    else:
        with start(world(), RuntimeOptions(threads=running.threads)) as runtime:
            everyone = question.everyone()
            tables = _tables(model, question, asked.explain, share_of(everyone), runtime.threads)
            result = {"users": len(everyone), "rows": write_tables(tables, out, world(), model.schema.readers)}
            question.notices += describe_fallbacks(np.count_nonzero(question.falls_back(everyone)))
    report(result | {"notices": question.notices}, out, as_json)


def _tables(model: Model, question: Question, explain: bool, users: np.ndarray, threads: Threads) -> Iterator[dict]:
    names = model.schema.axes[USER].ids(users)
    for lists in question.lists(users, threads):
        table = columns_of(lists, _NAMES, names, model.schema.axes[ITEM])
        yield table | ({"because": question.because(users, lists)} if explain else {})


def _some(
    model: Model, question: Question, asked: RecommendOptions, users: list, out: Path | None, as_json: bool
) -> dict[str, Any]:
    if asked.history is not None and len(users) > 1:
        raise InputError("--history holds one user's events, so give --for once at most.")
    with world().together():
        lists = [(asked.group or _NEWCOMER if user is None else user, question.ranked(user)) for user in users]
    for user, ranked in lists:
        if ranked.fallback:
            who = f"The taste of {user!r} is unknown" if asked.history is None else "The history shows no taste"
            hint = " For several users, repeat --for." * ("," in str(user))
            question.notices.append(f"{who}, so the list is a fallback: the popular items.{hint}")

    def table(user: Any, ranked: Ranked) -> dict[str, Any]:
        columns = ranked_columns(ranked, _NAMES, user) | {"fallback": np.full(len(ranked), ranked.fallback)}
        return columns | ({"because": np.array(reasons_text(ranked), object)} if asked.explain else {})

    if as_json and out is None:
        return {"lists": [{"user": user, **ranked.to_json(), "fallback": ranked.fallback} for user, ranked in lists]}
    return {"users": len(lists), "rows": write_lists([table(*pair) for pair in lists], out, model.schema.readers)}
