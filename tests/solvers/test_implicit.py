import gzip

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import hpc_tensor as ht
from hpc_tensor.entries import Entries
from tests.helpers import DATA, cli_json, dense, needs_data, random_entries, spread
from tests.solvers.contract import Contract

GIVEN = {"rank": 10, "dtype": "float64", "weighting": "log", "beta": 4.0, "reg": 1.0, "threads": 1}


def genres(n_users, n_items, n_contexts, nnz, seed=0, moves=True):
    """Return distinct cells in which a user takes from one of four genres, which `moves` with the context."""
    rng = np.random.default_rng(seed)
    users, contexts = rng.integers(n_users, size=nnz), rng.integers(n_contexts, size=nnz)
    items = rng.integers(n_items // 4, size=nnz) * 4 + (users + moves * contexts) % 4
    return rng.permutation(np.unique(np.c_[users, items, contexts], axis=0))


def counts(shape, nnz):
    coords, values = random_entries(shape, nnz)
    return coords, np.ceil(values**2), shape


def ndcg(model, train, test):
    """Return NDCG@10 by its definition, with one list for each user and context among the `test` cells."""
    found = []
    for user, context in np.unique(test[:, [0, 2]], axis=0):
        relevant = test[(test[:, 0] == user) & (test[:, 2] == context), 1]
        query = model.factors[0][user] * (model.factors[2][context] if len(model.factors) > 2 else 1)
        scores = model.factors[1] @ query
        scores[train[train[:, 0] == user, 1]] = -np.inf
        gains = 1 / np.log2(np.arange(2, 12))
        found.append(np.isin(np.argsort(-scores)[:10], relevant) @ gains / gains[: len(relevant)].sum())
    return np.mean(found)


class TestWeightedALS(Contract):
    function = "implicit"
    options = {"rank": 10, "dtype": "float64"}  # noqa: RUF012

    def planted(self):
        coords = genres(100, 120, 2, 2500)
        return coords, 1.0 + coords.sum(axis=1) % 3, (100, 120, 2)

    def check_recovery(self, model):
        users, items, contexts = np.indices(model.shape).reshape(3, -1)
        scores = model.predict(np.c_[users, items, contexts]).reshape(model.shape)
        liked = ((users + contexts) % 4 == items % 4).reshape(model.shape)
        # Without the context, half of each list would be from the user's other genre.
        assert np.take_along_axis(liked, np.argsort(-scores, axis=1)[:, :30], axis=1).mean() > 0.7


class TestBPR(TestWeightedALS):
    options = {"rank": 10, "dtype": "float64", "solver": "bpr"}  # noqa: RUF012
    tolerance = None
    loss_never_rises = False


@given(
    shape=st.lists(st.integers(3, 5), min_size=2, max_size=5),
    weighting=st.sampled_from(["linear", "log", "bm25"]),
    method=st.sampled_from(["cg", "cholesky"]),
)
def test_the_loss_is_that_of_the_definition_and_never_rises(shape, weighting, method):
    coords, values, shape = counts(tuple(shape), np.prod(shape) // 2)
    options = GIVEN | {"weighting": weighting, "alpha": 0.5, "reg": 0.3, "context_reg": 0.7 if shape[2:] else None}
    model = ht.implicit(ht.SparseTensor(coords, values, shape), iters=6, tol=0, linear_solver=method, **options)
    array, cells = dense(coords, values, shape), np.indices(shape).reshape(len(shape), -1).T
    totals, audience = (np.bincount(coords[:, mode], w, shape[mode]) for mode, w in enumerate([values, None]))
    n_users = np.count_nonzero(totals)
    half, rarity = totals[coords[:, 0]] * n_users / len(values) / 2, np.log1p(n_users / audience[coords[:, 1]])
    f = {"linear": values, "log": np.log1p(values), "bm25": values / (values + half) * rarity}[weighting]
    weights = np.where(array > 0, dense(coords, 0.5 + 4 * f, shape), 1 / np.prod(shape[2:]))
    users, items, *contexts = model.factors
    sizes = np.prod([np.mean(rows**2, axis=0) + 0.7 * rows.var(axis=0) for rows in contexts], axis=0)
    penalty = 0.3 * (np.sum(users**2 * sizes) + np.sum(items**2))
    assert model.loss == pytest.approx(weights.ravel() @ ((array > 0).ravel() - model.predict(cells)) ** 2 + penalty)
    assert (np.diff([record["loss"] for record in model.history]) < 1e-6).all()
    _, confidences = model.parameters.terms(Entries(tuple(coords.T), values))
    assert_allclose(confidences, 0.5 + 4 * f)


def test_exact_solves_give_the_factors_of_the_implicit_library():
    peer = pytest.importorskip("implicit.cpu.als")
    from scipy.sparse import csr_matrix
    from threadpoolctl import threadpool_limits

    coords, values, shape = counts((80, 60), 900)
    start = [np.random.default_rng(size).random((size, 50), np.float32) for size in shape]
    with threadpool_limits(1, "blas"):
        theirs = peer.AlternatingLeastSquares(50, regularization=2.0, alpha=3.0, use_cg=False, iterations=4)
        theirs.user_factors, theirs.item_factors = (rows.copy() for rows in start)
        theirs.fit(csr_matrix((values, tuple(coords.T)), shape), show_progress=False)
    tensor = ht.SparseTensor(coords, values, shape)
    ours = ht.implicit(tensor, 50, iters=4, tol=0, reg=2, alpha=0, beta=3, linear_solver="cholesky", init=start)
    assert_allclose(np.vstack(ours.factors), np.vstack([theirs.user_factors, theirs.item_factors]), atol=2e-4)


@pytest.mark.parametrize("moves", [True, False])
def test_a_context_lifts_the_ranking_or_is_left_out(moves):
    cells = genres(300, 400, 4, 10_000, moves=moves)
    train, test = cells[1500:], cells[:1500]
    flat, full = (ht.implicit(ht.SparseTensor(train[:, :n], np.ones(len(train))), 16, dtype="float64") for n in (2, 3))
    lift = ndcg(full, train, test) / ndcg(flat, train, test)
    assert lift > 1.2 if moves else lift == pytest.approx(1)
    assert (full.factors[2] == 1).all() != moves and bool(full.summary["notices"]) != moves
    if not moves:  # then `evaluate` has one list a user, and so the same score, with the mode and without
        found = [fit.evaluate(ht.SparseTensor(test[:, : len(fit.shape)], np.ones(1500))) for fit in (flat, full)]
        assert found[1]["ndcg"] == pytest.approx(found[0]["ndcg"])


def test_the_defaults_do_not_depend_on_the_unit_of_the_values():
    coords, values, shape = counts((30, 40), 300)
    fits = [ht.implicit(ht.SparseTensor(coords, values * unit, shape), 10, dtype="float64") for unit in (1, 1e-9, 1e9)]
    assert [fit.loss for fit in fits] == pytest.approx([fits[0].loss] * 3)


@pytest.mark.filterwarnings("error", "ignore::hpc_tensor.NoticeWarning")
@pytest.mark.parametrize("reg", [None, 0, 1e6])
@pytest.mark.parametrize("n_modes", [2, 3])
def test_a_long_run_at_a_rank_above_every_mode_stays_finite(reg, n_modes):
    coords = np.array([[0, 0, 0], [0, 1, 1], [1, 1, 0], [1, 2, 1], [2, 3, 0]])[:, :n_modes]
    contexts = {"context_reg": 0.3} if n_modes > 2 else {}
    model = ht.implicit(ht.SparseTensor(coords, np.ones(5)), 32, iters=500, tol=0, reg=reg, threads=1, **contexts)
    assert all(factor.shape[1] == 32 and np.isfinite(factor).all() for factor in model.factors)
    assert model.factors[0].dtype == np.float32
    if reg == 0:
        assert_allclose(model.predict(coords), 1, atol=0.02)


@pytest.mark.mpi
def test_repeats_are_summed_and_a_zero_is_absent(group):
    repeated = ht.implicit(spread([[0, 0], [1, 1], [0, 0], [1, 0]], [1, 4, 2, 0], (2, 2), group), **GIVEN)
    summed = ht.implicit(ht.SparseTensor([[0, 0], [1, 1]], [3, 4]), **GIVEN)
    assert repeated.loss == pytest.approx(summed.loss) and repeated.summary["duplicates"] == 1


@pytest.mark.mpi
def test_empty_slices_are_zero_and_change_nothing(group):
    coords, values, shape = counts((9, 7), 40)
    gapped = ht.implicit(spread(coords * [1000, 1], values, (9000, 50), group), **GIVEN)
    assert gapped.loss == pytest.approx(ht.implicit(ht.SparseTensor(coords, values, shape), **GIVEN).loss)
    assert [factor.any(axis=1).sum() for factor in gapped.factors] == [9, 7]


@pytest.mark.mpi
@pytest.mark.parametrize(("values", "message"), [([0, 0], "nothing to fit"), ([1, -2], "at 1, 1 is -2")])
def test_values_that_count_nothing_are_refused(group, values, message):
    with pytest.raises(ht.InputError, match=message):
        ht.implicit(spread([[0, 0], [1, 1]], values, (2, 2), group))


@pytest.mark.parametrize(
    "options",
    [
        {"step": 0.1},
        {"negatives": "popular"},
        {"alpha": 1, "solver": "bpr"},
        {"cg_steps": 3, "linear_solver": "cholesky"},
        {"context_reg": 1},
        {"alpha": 0, "beta": 0},
    ],
)
def test_an_option_that_does_not_apply_is_refused(options):
    with pytest.raises(ht.InputError, match="--" + next(iter(options)).replace("_", "-")):
        ht.implicit(ht.SparseTensor([[0, 0]], [1]), **options)


def test_factors_that_cannot_be_held_are_refused():
    with pytest.raises(ht.InputError, match="would need"):
        ht.implicit(ht.SparseTensor([[10**12, 0]], [2]))


def test_a_step_that_diverges_is_refused():
    with pytest.raises(ht.InputError, match="diverged"):
        ht.implicit(ht.SparseTensor(*counts((30, 40), 300)), 10, dtype="float64", solver="bpr", step=1e6)


def test_popular_negatives_push_popular_items_down():
    rng = np.random.default_rng(0)
    coords = np.c_[rng.integers(300, size=4000), (600 * rng.random(4000) ** 3).astype(int)]
    tensor, popularity = ht.SparseTensor(coords, np.ones(4000)), np.bincount(coords[:, 1])
    likeness = {}
    for negatives in ("uniform", "popular"):
        model = ht.implicit(tensor, 10, dtype="float64", solver="bpr", negatives=negatives, iters=40, threads=2)
        likeness[negatives] = np.corrcoef(model.factors[1] @ model.factors[0].mean(axis=0), popularity**0.5)[0, 1]
    assert likeness["uniform"] > 0.6 > 0.3 > likeness["popular"]


@pytest.mark.mpi
def test_the_held_out_ndcg_is_that_of_the_definition(group):
    from hpc_tensor.kernels.cpu.threads import Threads
    from hpc_tensor.solvers.holdout import split

    coords = genres(60, 80, 2, 1200)
    model = ht.implicit(spread(coords, np.ones(len(coords)), (60, 80, 2), group), holdout=0.2, context_reg=1, **GIVEN)
    train, test = split(ht.SparseTensor(coords, np.ones(len(coords))), 0.2, "random", 0, Threads(1))
    assert model.summary["holdout_ndcg"] == pytest.approx(ndcg(model, train.coords, test.coords))


def test_old_events_fade_and_the_latest_can_be_held_out(tmp_path):
    day = 86_400
    lines = [
        f"u{user},{'ab'[user % 2]}{(user + n) % 12},{1_700_000_000 + n * day}" for user in range(24) for n in range(8)
    ]
    (path := tmp_path / "plays.csv").write_text("\n".join(["user,item,time", *lines]))
    options = GIVEN | {"modes": ["user", "item", "time:year"], "weighting": "linear", "context_reg": 1}
    faded = ht.implicit(path, half_life="1d", **options)
    assert_allclose(np.unique(faded.parameters.events["settled"]["values"]), 0.5 ** np.arange(7, -1, -1))
    assert ht.implicit(path, holdout=0.25, holdout_by="time", **options).summary["holdout_ndcg"] > 0.5


@needs_data
def test_the_defaults_beat_the_tuned_peer_on_lastfm(tmp_path):
    with gzip.open(DATA / "lastfm-2k" / "user_artists.dat.gz", "rt") as file:
        header, *lines = file
    (tmp_path / "train.tsv").write_text(header + "".join(line for n, line in enumerate(lines) if n % 5 != 4))
    (tmp_path / "test.tsv").write_text(header + "".join(lines[4::5]))
    cli_json("implicit", tmp_path / "train.tsv", "--modes", "1,2", "--value", "3", "--out", tmp_path / "model.h5")
    assert cli_json("evaluate", tmp_path / "model.h5", tmp_path / "test.tsv")["ndcg"] >= 0.2614
