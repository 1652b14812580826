"""A small table of ratings with a known structure, and the command line in this process."""

import functools
import json
import random

import pandas as pd

import hpc_tensor as ht
from hpc_tensor.cli.main import _run

COLUMNS = {"modes": "user,item", "value": "rating"}


@functools.cache
def _build_ratings():
    generator = random.Random(0)
    users, items = ([generator.uniform(-1.4, 1.4) for _ in range(30)] for _ in range(2))
    rows = [
        (user + 1, item + 1, round(3 + users[user] * items[item], 1), f"2024-06-{1 + (7 * user + item) % 28:02d}")
        for user in range(30)
        for item in range(30)
    ]
    return pd.DataFrame(rows, columns=["user", "item", "rating", "when"])


def build_split():
    """Return 720 training and 180 test rows of 30 x 30 ratings of rank 1."""
    ratings = _build_ratings()
    is_test = (ratings["user"] + ratings["item"]) % 5 == 1
    return ratings[~is_test].reset_index(drop=True), ratings[is_test].reset_index(drop=True)


@functools.cache
def fit_ratings_model():
    """Return a model of the training rows, which the caller must not change. Its test RMSE is 0.029."""
    return ht.complete(build_split()[0], rank=4, threads=1, **COLUMNS)


def run_command(*arguments):
    _run(list(map(str, arguments)))


def run_json(capfd, *arguments):
    capfd.readouterr()
    run_command(*arguments, "--json")
    return json.loads(capfd.readouterr().out)
