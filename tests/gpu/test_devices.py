"""Choosing a GPU, and refusing clearly what cannot run on one."""

import subprocess
import sys

import numpy as np
import pytest

import hpc_tensor as ht
from hpc_tensor.parallel.runtime import open_backend
from tests.gpu.test_fits import fit, planted
from tests.helpers import ROOT, cli_json, environment, refusal, spread

STAND_IN = {"PYTHONPATH": f"{ROOT}:{ROOT / 'tests' / 'gpu' / 'stand_in'}"}


def test_no_cupy_is_refused_before_the_data_is_read(monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy", None)
    with pytest.raises(ht.InputError, match=r"needs CuPy.*hpc-tensor\[cuda\]"):
        ht.cp("absent.tns", device="cuda")


def test_no_gpu_is_one_message_from_several_processes():
    message = refusal("cp", "absent.tns", "--device", "cuda", n_procs=2, CUDA_VISIBLE_DEVICES="", **STAND_IN)
    assert "found no GPU" in message


def test_a_missing_library_is_refused(emulated, cupy, monkeypatch):
    monkeypatch.setattr(cupy.linalg, "inv", lambda _: __import__("libcusolver"))
    with pytest.raises(ht.InputError, match=r"a test on the GPU failed.*libcusolver"):
        fit("cp", device="cuda")


@pytest.mark.mpi
@pytest.mark.parametrize("name", ["cp", "ridge", "implicit"])
def test_too_little_memory_on_one_gpu_is_refused_everywhere_before_any_kernel(emulated, group, monkeypatch, name):
    monkeypatch.setattr(emulated, "memory_bytes", 4000 if group.process == group.n_procs - 1 else 2**30)
    emulated.launches.clear()
    with pytest.raises(ht.InputError, match=r"GB more on GPU 0, .* Lower --rank"):
        fit(name, spread(*planted(), group), device="cuda")
    assert not emulated.launches


def test_running_out_of_memory_later_is_a_message_too(emulated, monkeypatch):
    with pytest.raises(ht.InputError, match=r"Out of memory.* Lower --rank"):
        fit("cp", device="cuda", progress=lambda _: monkeypatch.setattr(emulated, "memory_bytes", 100))


@pytest.mark.mpi
def test_processes_take_the_visible_gpus_in_turn(emulated, group, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "5,2")
    backend = open_backend(group, "cuda")
    with backend.running():
        assert emulated.device == group.process % 2
    assert (emulated.device, backend.n_sharers) == (0, len(range(group.process % 2, group.n_procs, 2)))


@pytest.mark.parametrize(
    ("function", "options"),
    [
        ("tucker", {}),
        ("tt", {}),
        ("cp", {"nonneg": True}),
        ("complete", {"solver": "sgd"}),
        ("complete", {"solver": "luals"}),
        ("complete", {"model": "tucker"}),
        ("complete", {"nonneg": True, "reg": 1}),
        ("implicit", {"solver": "bpr"}),
        ("implicit", {"linear_solver": "qr"}),
    ],
)
def test_what_has_no_kernels_is_refused(emulated, function, options):
    emulated.launches.clear()
    with pytest.raises(ht.InputError, match="CPU only"):
        getattr(ht, function)(ht.SparseTensor(*planted()), 2, device="cuda", **options)
    assert not emulated.launches


def test_half_precision_needs_a_gpu():
    with pytest.raises(ht.InputError, match="--dtype float16 needs --device cuda"):
        fit("cp", dtype=np.float16)


def test_the_commands_reach_the_gpu(emulated, tmp_path):
    report = cli_json("doctor", CUDA_VISIBLE_DEVICES="0", **STAND_IN)
    assert (report["devices"], report["cuda"]) == (["cpu", "cuda:0 Stand-in, sm_90, 17 GB"], "test fit passed")
    expected = fit("implicit", out=tmp_path / "model.h5").recommend(3, k=4)
    asked = "recommend", tmp_path / "model.h5", "--for", 3, "--k", 4, "--device", "cuda"
    assert cli_json(*asked, **STAND_IN)["lists"][0]["ids"] == expected.ids.tolist()


def test_the_slurm_script_asks_for_the_gpu_and_requeues(tmp_path):
    for name, status in ("srun", 75), ("scontrol", 0):
        (tmp_path / name).write_text(f'#!/bin/sh\necho {name} "$@"\nexit {status}\n')
        (tmp_path / name).chmod(0o755)
    variables = environment(PATH=f"{tmp_path}:/usr/bin:/bin", SLURM_JOB_ID="7", SLURM_CPUS_PER_TASK="8")
    done = subprocess.run(
        ["bash", ROOT / "slurm/gpu.sbatch", "cp", "x.tns"], env=variables, capture_output=True, text=True
    )
    assert done.returncode == 75
    assert done.stdout.endswith(" cp x.tns --checkpoint checkpoint-7 --device cuda\nscontrol requeue 7\n")
