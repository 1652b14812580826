import pickle

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import hpc_tensor as ht
from hpc_tensor.driver.rounds import Rounds
from hpc_tensor.entries import Entries
from hpc_tensor.io.id_lists import parse_id_lines
from hpc_tensor.parallel.group import Group
from hpc_tensor.parallel.runtime import RuntimeOptions, start
from hpc_tensor.solvers.federation import party as party_module
from hpc_tensor.solvers.federation.masking import MaskedSums
from hpc_tensor.solvers.federation.options import FederateOptions
from hpc_tensor.solvers.federation.party import OWN, SENSITIVITY, SHARED, Party
from hpc_tensor.solvers.federation.privacy import Budget, noised
from tests.helpers import cli_json, refusal
from tests.solvers.coupling.planted import write

dp_accounting = pytest.importorskip("dp_accounting")
pytest.importorskip("cryptography")

N_SHARED, RANK = 12, 3
AGREED = {"shared": range(N_SHARED), "range": (1, 5), "rank": RANK, "modes": "user,item", "value": "rating"}


def own_ratings(party):
    """Two users are not shared, and some ratings are out of range."""
    rng = np.random.default_rng(party)
    users, items = rng.integers(0, N_SHARED + 2, 40), rng.integers(0, 5, 40)
    return {"user": users, "item": np.array([f"secret{party}-{n}" for n in items]), "rating": rng.uniform(0, 6, 40)}


@pytest.fixture
def federate(group):
    if group.n_procs == 1:
        pytest.skip("a federation has two parties or more")
    return lambda data=None, **how: ht.federate(data or own_ratings(group.process), comm=group.comm, **AGREED | how)


def party_of(users, items, values):
    options = FederateOptions(range=(1, 5), rank=RANK, no_noise=True)
    entries = Entries((np.array(users, np.uint16), np.array(items, np.uint16)), np.array(values, float))
    with start(Group(), RuntimeOptions(threads=1)) as runtime:
        return Party(entries, (N_SHARED, 5), options, Budget(options), runtime)


def pooled(n_parties, n_rounds):
    """The algorithm in one place, on all the ratings."""
    tables = [own_ratings(party) for party in range(n_parties)]
    users, names, values = (np.concatenate([table[name] for table in tables]) for name in ("user", "item", "rating"))
    kept, source = users < N_SHARED, np.repeat(range(n_parties), 40)
    users, items, source = users[kept], np.unique(names[kept], return_inverse=True)[1], source[kept]
    values = (values[kept].clip(1, 5) - 3) / 2
    values -= (np.bincount(source, values) / np.bincount(source))[source]

    def solve(index, size, others):
        z = np.c_[
            others[:, :-1] / np.maximum(1, 2 * np.linalg.norm(others[:, :-1], axis=1))[:, None], np.ones(len(others))
        ]
        t, masks = (values - others[:, -1]).clip(-1, 1), index == np.arange(size)[:, None]
        return np.array([np.linalg.solve(z[m].T @ z[m] + 5 * np.eye(RANK + 1), z[m].T @ t[m]) for m in masks])

    rows = party_of([], [], []).start()[np.argsort(sorted(range(N_SHARED), key=str))]
    for _ in range(n_rounds):
        rows = solve(users, N_SHARED, solve(items, items.max() + 1, rows[users])[items])
    return rows


@pytest.mark.mpi
def test_with_no_noise_the_parties_equal_the_pooled_algorithm(group, federate):
    model = federate(no_noise=True)
    assert_allclose(model.shared_rows[np.argsort(model.shared_ids)], pooled(group.n_procs, 3), atol=1e-9)
    assert model.summary["federation"]["epsilon"] is None


@pytest.mark.mpi
def test_no_message_holds_an_unmasked_contribution(group, federate, monkeypatch, shared_path):
    words, others, plain = [], [], []

    def record(name, call):
        def recording(self, *arguments, **keywords):
            if self.n_procs > 1:
                (words if name == "allreduce" else others).append(pickle.loads(pickle.dumps(arguments)))
            return call(self, *arguments, **keywords)

        return recording

    def summing(self, values, real=MaskedSums.sum):
        plain.append(np.rint(values * 2.0**32).astype(np.int64).view(np.uint64))
        return real(self, values)

    for name in "allgather", "broadcast", "allreduce", "exchange", "alltoall", "transpose_counts":
        monkeypatch.setattr(Group, name, record(name, getattr(Group, name)))
    monkeypatch.setattr(MaskedSums, "sum", summing)
    for run in range(2):  # the same data and seed twice
        federate(
            no_noise=True,
            iters=2,
            out=shared_path / f"m{run}-{{party}}.h5",
            checkpoint=shared_path / f"{run}-{{party}}",
        )
    monkeypatch.undo()

    masks = np.array([sent[0] - own for sent, own in zip(words, plain, strict=True)])
    assert len(masks) == 4 and len(np.unique(masks)) == masks.size and masks.all()
    assert abs(np.unpackbits(np.array(words).view(np.uint8)).mean() - 0.5) < 0.015
    for (item,) in others:  # verdicts, counts of rounds, a digest and a public key
        assert item in (None, False, (0, 0, False)) or (isinstance(item, str | bytes) and len(item) == 32)
    stored = b"".join(path.read_bytes() for path in shared_path.glob(f"m0-{group.process}.h5"))
    assert [party for party in range(group.n_procs) if f"secret{party}".encode() in stored] == [group.process]
    assert b"secret" not in (shared_path / f"0-{group.process}" / "rounds.h5").read_bytes()


@pytest.mark.mpi
def test_noise_is_on_by_default_and_ignores_the_seed(federate):
    first, second = (federate(seed=1, iters=1) for _ in range(2))
    assert not np.isclose(first.shared_rows, second.shared_rows, atol=0).any()
    assert 2.999 < first.summary["federation"]["epsilon"] <= 3


@pytest.mark.mpi
@pytest.mark.parametrize("n_finished", [0, 1])
def test_a_resumed_run_counts_what_was_spent(group, federate, monkeypatch, shared_path, n_finished):
    """The job dies after the second sum, when no party or only the first has written its result down."""

    def dying(self, total, real=Rounds._finish):
        if self.record.done == 1 and group.process >= n_finished:
            raise OSError
        real(self, total)

    how = {"no_noise": True, "checkpoint": shared_path / "{party}"}
    with monkeypatch.context() as patch, pytest.raises(ht.InputError):
        patch.setattr(Rounds, "_finish", dying)
        federate(**how)
    for _ in range(2):  # the second time, nothing is left to spend
        model = federate(**how)
        assert [model.summary["federation"][name] for name in ("rounds_spent", "iterations")] == [3, 2 + n_finished]
        assert_allclose(
            model.shared_rows[np.argsort(model.shared_ids)], pooled(group.n_procs, 2 + n_finished), atol=1e-9
        )
    with pytest.raises(ht.InputError) as caught:
        federate(**how, iters=4)
    assert "whole new budget" in str(caught.value.__context__)


@pytest.mark.mpi
def test_a_party_keeps_its_errors(group, federate):
    bad = {"user": [1], "item": ["a"], "rating": ["secret"]}
    with pytest.raises(ht.InputError, match="Party 1 cannot go on") as caught:
        federate(bad if group.process == 1 else None)
    assert "secret" not in str(caught.value) and ("secret" in str(caught.value.__context__)) == (group.process == 1)
    with pytest.raises(ht.InputError, match="differ"):
        federate(epsilon=1 + group.process)


@pytest.mark.mpi
def test_quoted_shared_ids_match_and_no_match_spends_nothing(group, federate, shared_path):
    (path := shared_path / f"users{group.process}.txt").write_text("".join(f'"{n}"\n' for n in range(N_SHARED)))
    model = federate(shared=path, no_noise=True)
    assert_allclose(model.shared_rows[np.argsort(model.shared_ids)], pooled(group.n_procs, 3), atol=1e-9)
    with pytest.raises(ht.InputError, match="Party 0 cannot go on") as caught:
        federate(shared=["u1", "u2"], checkpoint=shared_path / "rounds{party}")
    assert "is in --shared" in str(caught.value.__context__) and not list(shared_path.glob("*/rounds.h5"))


@pytest.mark.parametrize(
    "text, expected",
    [(' "a ""b"""\r\n\nMatrix, The\n\'-x\n', ['a "b"', "Matrix, The", "-x"]), ("1.0\n20.0\n", ["1", "20"])],
)
def test_shared_ids_are_read_as_a_csv_column_is(text, expected):
    assert parse_id_lines(text) == expected


@pytest.mark.mpi
def test_one_partys_options_stop_them_all(group, federate, shared_path):
    with pytest.raises(ht.InputError, match="--epsilon"):
        federate(epsilon=-1 if group.process == 1 else 1)
    with pytest.raises(ht.InputError, match="use of --checkpoint"):
        federate(checkpoint=shared_path / "{party}" if group.process == 1 else None)


@pytest.mark.mpi
def test_what_would_spoil_the_model_is_dealt_with_before_the_rounds(federate, shared_path):
    with pytest.raises(ht.InputError, match=r"m\d.csv"):
        federate(out=shared_path / "m{party}.csv", checkpoint=shared_path / "rounds{party}")
    indexed = ht.SparseTensor(np.eye(2, dtype=int), np.ones(2))
    with pytest.raises(ht.InputError) as caught:
        federate(indexed, shared=[1, "ann"], modes=None, value=None, checkpoint=shared_path / "rounds{party}")
    assert "whole numbers" in str(caught.value.__context__)
    assert not list(shared_path.glob("rounds*/rounds.h5"))
    wild = {name: np.tile(column, 5) for name, column in own_ratings(0).items()}
    wild["rating"][0] = 5000
    model = federate(wild, iters=1)
    assert model.parameters.high < 6 and "5000 at" in model.summary["notices"][0]


@pytest.mark.mpi
def test_a_sum_never_wraps_round(group):
    total = MaskedSums(group, 32).sum(np.array([1e300, -1e300, -0.25]))
    assert_allclose(total, [2**30, -(2**30), -0.25 * group.n_procs])


@settings(max_examples=15, deadline=None, derandomize=True)
@given(st.integers(0, 99), st.floats(-1e9, 1e9), st.sampled_from([SHARED, OWN]))
def test_one_rating_moves_the_equations_by_at_most_the_sensitivity(seed, value, mode):
    rng = np.random.default_rng(seed)
    users, items, values = rng.integers(0, N_SHARED, 30), rng.integers(0, 5, 30), np.r_[value, rng.uniform(1, 5, 29)]
    others = rng.normal(0, 10.0 ** rng.integers(-1, 3), (5 if mode == SHARED else N_SHARED, RANK + 1))
    a, b = (party_of(users[n:], items[n:], values[n:]).equations(mode, others, 0.3) for n in (0, 1))
    assert 1 <= np.linalg.norm(a - b) <= SENSITIVITY


def test_the_noise_that_is_drawn_spends_the_budget_that_is_stated(monkeypatch):
    party, drawn = party_of([0], [0], [3]), []
    party._budget = Budget(FederateOptions(range=(1, 5), epsilon=2, delta=1e-6, iters=4))
    monkeypatch.setattr(party_module, "noised", lambda values, deviation: drawn.append(deviation) or values)
    party.contribution(party.start())
    accountant = dp_accounting.pld.PLDAccountant(value_discretization_interval=1e-3)
    for deviation, sensitivity in zip(drawn, (2**0.5, SENSITIVITY, SENSITIVITY), strict=True):
        accountant.compose(dp_accounting.GaussianDpEvent(deviation / sensitivity), 4)
    assert accountant.get_epsilon(1e-6) == pytest.approx(2, abs=0.01)


def test_noise_is_normal():
    from scipy.stats import kstest, norm

    assert kstest(noised(np.full(20_000, 5.0), 3.0), norm(5, 3).cdf).pvalue > 1e-9


def test_the_command_prints_only_what_is_public(tmp_path):
    for party in range(2):
        write(tmp_path / f"shop{party}.csv", own_ratings(party))
    (tmp_path / "users.txt").write_text("".join(f"{n}\n" for n in range(N_SHARED)))
    words = ["federate", tmp_path / "shop{party}.csv", "--shared", tmp_path / "users.txt", "--range", "1,5"]
    words += ["--modes", "user,item", "--value", "rating", "--out", tmp_path / "m{party}.h5"]
    summary = cli_json(*words, n_procs=2)
    assert summary == ht.load(tmp_path / "m1.h5").summary["federation"] | {"notices": []}
    (tmp_path / "shop1.csv").write_text("user,item,rating\n1,a,2\n2,a,secret\n")
    assert "secret" not in refusal(*words, n_procs=2)
    assert "secret" in (tmp_path / "m1.h5.error.txt").read_text()


@pytest.mark.parametrize("bad", [{"range": None}, {"range": "5,1"}, {"epsilon": 0}, {"no_noise": True, "epsilon": 1}])
def test_bad_privacy_options_are_refused(bad):
    with pytest.raises(ht.InputError, match=f"--{next(iter(bad))}".replace("_", "-")):
        ht.federate(own_ratings(0), **AGREED | bad)
