"""The installed package: its imports, its wheel, and warmup."""

import shutil
import zipfile

import pytest
import torch

import fastsample as fs
from fastsample._request import Adjustments, Request, RngState
from fastsample._rules import RULES

from ..support.checks import ROOT, run_python

SAMPLE = "import torch, fastsample as fs; print(fs.__file__, fs.sample(torch.eye(99)[7], top_k=1).item())"


@pytest.mark.slow
def test_import_loads_neither_triton_nor_transformers():
    script = f"{SAMPLE}; import sys; print('triton' in sys.modules, 'transformers' in sys.modules)"
    assert run_python("-c", script).stdout.split()[1:] == ["7", "False", "False"]


@pytest.mark.slow
def test_the_wheel_works_outside_the_checkout(tmp_path):
    pytest.importorskip("build")
    source, site = tmp_path / "source", tmp_path / "site"
    shutil.copytree(
        ROOT, source, symlinks=True, ignore=shutil.ignore_patterns(".*", "build", "*.egg-info", "__pycache__")
    )
    run_python("-m", "build", "--no-isolation", "--outdir", tmp_path, source)  # through the sdist
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(site)
    assert [path.name for path in site.iterdir() if path.suffix != ".dist-info"] == ["fastsample"]
    assert (site / "fastsample/py.typed").exists()
    expected = [str(site / "fastsample/__init__.py"), "7"]
    assert run_python("-c", f"import sys; sys.modules['triton'] = None; {SAMPLE}", cwd=site).stdout.split() == expected
    pytest.importorskip("triton")
    assert (
        run_python("-c", SAMPLE, cwd=site, FASTSAMPLE_BACKEND="triton", TRITON_INTERPRET="1").stdout.split() == expected
    )


@pytest.mark.slow
def test_warmup_runs_kernels_and_does_not_advance_the_generator(launches):
    device = "cuda" if torch.cuda.is_available() else "cpu"
    state = torch.cuda.get_rng_state if device == "cuda" else torch.get_rng_state
    before = state()
    fs.warmup(50, torch.float32, device, features=["sample", "multinomial"])
    assert launches
    assert torch.equal(before, state())


def test_the_kernels_take_every_per_row_setting():
    pytest.importorskip("triton")
    from fastsample.kernels.common.arguments import PenaltySettings, RngArguments, Settings

    backend_settings = RULES.keys() & {*Request._fields, *Adjustments._fields, *RngState._fields}
    assert backend_settings <= {*Settings._fields, *PenaltySettings._fields, *RngArguments._fields}


def test_warmup_rejects_unknown_features():
    with pytest.raises(ValueError, match="typical"):
        fs.warmup(50, torch.float32, "cpu", features=["sample", "typical"])
