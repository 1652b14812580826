"""One model, used from several threads."""

import copy
import pickle
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import hpc_tensor as ht
from tests.cases import COLUMNS, build_split, fit_ratings_model

TRAIN, TEST = build_split()


@pytest.fixture(autouse=True)
def frequent_thread_switches():
    former = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    yield
    sys.setswitchinterval(former)


@pytest.mark.parametrize("function", ["complete", "cp", "implicit"])
def test_concurrent_updates_lose_no_user(function):
    model = getattr(ht, function)(TRAIN, rank=4, iters=1, reg=0.1, dtype="float64", **COLUMNS)

    def add_users(first):
        for user in range(first, first + 40):
            model.update([[user, 1 + user % 30]], [4.0])

    with ThreadPoolExecutor(4) as executor:
        list(executor.map(add_users, range(100, 500, 100)))
    assert model.shape == (190, 30) and model.summary["updates"] == 160 and len(model.factors[0]) == 190


def test_queries_and_saves_see_the_model_before_or_after_an_update(tmp_path):
    model, serial = (copy.deepcopy(fit_ratings_model()) for _ in range(2))
    rows = TEST[["user", "item"]].to_numpy()
    batches = [TRAIN.sample(100, random_state=n).assign(rating=1.0 + n % 5) for n in range(12)]

    def predict_saved(model):
        model.save(tmp_path / "m.h5")
        return ht.load(tmp_path / "m.h5").predict(rows)

    queries = [
        lambda model: model.predict(rows),
        lambda model: model.recommend(1, include_seen=True).scores,
        lambda model: copy.deepcopy(model).predict(rows),
        predict_saved,
    ]
    states = [[query(serial)] for query in queries]
    for batch in batches:
        serial.update(batch)
        for results, query in zip(states, queries, strict=True):
            results.append(query(serial))
    is_done = threading.Event()

    def check_queries(query, results):
        while not is_done.is_set():
            assert np.abs(np.array(results) - query(model)).max(axis=1).min() < 1e-9

    with ThreadPoolExecutor(len(queries)) as executor:
        futures = list(map(executor.submit, [check_queries] * len(queries), queries, states))
        try:
            for batch in batches:
                model.update(batch)
        finally:
            is_done.set()
        for future in futures:
            future.result()
    assert np.allclose(pickle.loads(pickle.dumps(model)).predict(rows), states[0][-1])
