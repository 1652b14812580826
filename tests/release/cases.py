"""The fits and tensors whose files each release archive holds. Paths are relative to the extracted archive."""

import numpy as np

import hpc_tensor as ht

MATRIX = {"modes": "user,item", "value": "rating"}
CUBE = {"modes": "user,item,when:month", "value": "rating"}
DECAYED = MATRIX | {"weight": "trust", "time": "when", "half_life": "90d"}
SAVED_ITERATIONS = 2
RESUMED_ITERATIONS = 4

TENSORS = {
    "labels": ("events.csv", MATRIX),
    "calendar": ("events.csv", CUBE),
    "cycles": ("events.csv", {"modes": "user,when:weekday,when:hour"}),
    "windows": ("events.csv", {"modes": "item,when:q3,when:2w", "value": "rating"}),
    "decayed": ("events.csv", DECAYED),
    "indices": ("cube.tns", {}),
}

# The function in hpc_tensor, and its keywords.
FITS = {
    "cp": ("cp", CUBE),
    "cp-init": ("cp", CUBE | {"init": "models/cp.h5"}),
    "cp-nonneg": ("cp", CUBE | {"nonneg": True}),
    "cp-poisson": ("cp", CUBE | {"loss": "poisson"}),
    "cp-huber": ("cp", CUBE | {"loss": "huber"}),
    "cp-starts": ("cp", CUBE | {"starts": 2}),
    "cp-anderson": ("cp", CUBE | {"accelerate": "anderson"}),
    "cp-sampled": ("cp", CUBE | {"solver": "sampled"}),
    "cp-stale": ("cp", CUBE | {"staleness": 1}),
    "tucker": ("tucker", CUBE),
    "tt": ("tt", CUBE),
    "ratings": ("complete", CUBE),
    "ratings-decayed": ("complete", DECAYED | {"reg": 0.1}),
    "ratings-holdout": ("complete", CUBE | {"holdout": 0.2, "smooth": "month"}),
    "ratings-nonneg": ("complete", MATRIX | {"nonneg": True}),
    "ratings-gibbs": ("complete", MATRIX | {"solver": "gibbs"}),
    "ratings-sgd": ("complete", MATRIX | {"solver": "sgd"}),
    "ratings-tucker": ("complete", CUBE | {"model": "tucker"}),
    "ratings-tt": ("complete", CUBE | {"model": "tt"}),
    "implicit": ("implicit", CUBE | {"context_reg": 0.3, "dtype": "float64"}),
    "implicit-bpr": ("implicit", MATRIX | {"solver": "bpr"}),
    "coupled-ratings": ("couple", MATRIX),
    "coupled-implicit": ("couple", {"modes": "user,item", "dtype": "float64"}),
}
# Fits whose data release 0.1.0 prepared by other rules, or that later releases iterate in another way. Their
# checkpoints are in a second archive. The function in hpc_tensor, its data sets, and its keywords.
WEIGHTED = MATRIX | {"weight": "trust"}
MIGRATED_FITS = {
    "dropped": ("complete", ["one-extreme.csv"], MATRIX),
    "dropped-tucker": ("complete", ["one-extreme.csv"], CUBE | {"model": "tucker"}),
    "kept": ("complete", ["two-extremes.csv"], MATRIX),
    "heavy": ("complete", ["heavy.csv"], WEIGHTED | {"reg": 0.1}),
    "coupled-extremes": ("couple", ["one-extreme.csv", "two-extremes.csv"], MATRIX | {"share": "user"}),
    "coupled-heavy": ("couple", ["heavy.csv", "events.csv"], WEIGHTED | {"share": "user"}),
    "coupled-mapped": ("couple", ["mapped.tns", "other.tns"], {"share": "mode1"}),
    "select-dropped": ("select", ["one-extreme.csv"], MATRIX | {"absent": "unknown"}),
    "select-heavy": ("select", ["heavy.csv"], WEIGHTED | {"absent": "unknown"}),
    "select-mapped": ("select", ["mapped.tns"], {"absent": "zero"}),
    "cp-mapped": ("cp", ["mapped.tns"], {}),
    "ratings-mapped": ("complete", ["mapped.tns"], {}),
    "gibbs-contexts": ("complete", ["events.csv"], CUBE | {"solver": "gibbs", "holdout": 0.2}),
    "implicit-decayed": ("implicit", ["events.csv"], MATRIX | {"time": "when", "half_life": "12h", "dtype": "float64"}),
    "ridge-contexts": ("complete", ["events.csv"], CUBE | {"reg": 0.1}),
    "ridge-tt": ("complete", ["events.csv"], CUBE | {"reg": 0.1, "model": "tt"}),
}
MAPPED_FEDERATION = {"range": (1, 5), "rank": 3, "no_noise": True, "shared": list(range(1, 13))}
FEDERATION = MATRIX | {"range": (1, 5), "rank": 3, "no_noise": True, "shared": [f"u{n}" for n in range(12)]}
ROWS = [[f"u{n}", 100 + (3 * n) % 10, f"2024-0{1 + n % 3}-15"] for n in range(12)] + [["new", 101, "2024-01-15"]]


def run_fit(name, iteration_count, checkpoint):
    """Fit on one thread. A Gibbs fit runs longer, so that its checkpoint is past the warm-up."""
    function, keywords = FITS[name]
    sources = [ht.Source("tags.csv", kind="tags", source_weight=1)] if function == "couple" else []
    iteration_count += 30 * (keywords.get("solver") == "gibbs")
    common = {"rank": 2, "iters": iteration_count, "tol": 0, "threads": 1, "checkpoint": checkpoint}
    return getattr(ht, function)("events.csv", *sources, **common, **keywords)


def run_migrated_fit(name, iteration_count, checkpoint):
    """Return the first iteration that was run, and the model's predictions or `select`'s scores."""
    function, sources, keywords = MIGRATED_FITS[name]
    keywords = keywords | {"threads": 1, "checkpoint": checkpoint}
    if function == "select":  # its trial fits finish, and a higher --max-rank resumes the sweep
        result = ht.select(*sources, max_rank=iteration_count // 2 + 1, starts=1, iters=3, **keywords)
        return None, [row.get("holdout_rmse", row.get("fit")) for row in result["ranks"]]
    warm_up_count = 30 * (keywords.get("solver") == "gibbs")
    model = getattr(ht, function)(*sources, rank=2, iters=iteration_count + warm_up_count, tol=0, **keywords)
    cells = [np.arange(10) % size for size in model.shape]
    return (model.summary["resumed_from"] or 0) - warm_up_count + 1, model.parameters.predict(cells).tolist()


def compute_predictions(model):
    return model.predict([row[: len(model.shape)] for row in ROWS]).tolist()


def compute_outputs(model):
    """Return results that together depend on all that a model stores. The model is updated in place."""
    outputs = {"predictions": compute_predictions(model), "scores": model.recommend("u1", k=3).scores.tolist()}
    if model.summary.get("solver") == "gibbs":
        outputs["deviations"] = model.predict([row[:2] for row in ROWS], std=True)[1].tolist()
    if model.summary.get("solver") != "bpr":
        model.update([row[: len(model.shape)] for row in ROWS[-2:]], [4.0, 2.0])
        outputs["updated"] = compute_predictions(model)
    return outputs


def describe_tensor(tensor):
    return {
        "modes": [axis.name for axis in tensor.schema.axes],
        "ids": [axis.ids(np.arange(axis.size)).tolist() for axis in tensor.schema.axes],
        "coords": tensor.coords.tolist(),
        "values": tensor.values.tolist(),
        "extras": {name: array.tolist() for name, array in tensor.entries.extras.items()},
    }
