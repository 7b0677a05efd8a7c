import gc
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from click.testing import CliRunner
from hypothesis import settings

from amcbench import api
from amcbench.cli import main
from signals import generate_frames
from toys import MOMENTS_SOURCE, NETS_SOURCE, make_tones

settings.register_profile("quick", derandomize=True, max_examples=25, deadline=None, database=None)
settings.load_profile("quick")
# One thread per test process, so that `pytest -n` scales.
os.environ["OMP_NUM_THREADS"] = "1"
# Garbage collection is slow with torch's many objects, so run it rarely.
gc.set_threshold(100_000)


@pytest.fixture(autouse=True)
def isolated_environment(tmp_path_factory, monkeypatch):
    """Keep every test away from the user's cache, the user's data and the network."""
    monkeypatch.setenv("AMCBENCH_CACHE", str(tmp_path_factory.mktemp("cache")))
    monkeypatch.setenv("AMCBENCH_OFFLINE", "1")
    monkeypatch.delenv("AMCBENCH_DATA", raising=False)


@pytest.fixture(scope="session")
def reference_data():
    """Return the directory of third-party files that AMCBENCH_TEST_DATA names, or skip."""
    directory = os.environ.get("AMCBENCH_TEST_DATA")
    if not directory:
        pytest.skip("AMCBENCH_TEST_DATA is not set")
    return Path(directory)


@pytest.fixture
def workspace(tmp_path, monkeypatch):
    """Change to a temporary directory that holds `tones.npz` and the toy models in `nets.py`."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    make_tones().save(tmp_path / "tones.npz")
    (tmp_path / "nets.py").write_text(NETS_SOURCE)
    return tmp_path


@pytest.fixture
def amcbench(workspace):
    """Return a function that runs a command line in `workspace` and asserts its exit code."""

    def invoke_command(line, code=0):
        result = CliRunner().invoke(main, line.split(), catch_exceptions=False)
        assert result.exit_code == code, result.output
        return result

    return invoke_command


@pytest.fixture
def records(workspace):
    """Return a function that reads the JSON records under `out`, sorted by file name."""

    def read_records(out="leaderboard"):
        paths = sorted((workspace / out / "results").glob("*.json"))
        return [json.loads(path.read_text()) for path in paths]

    return read_records


@pytest.fixture
def start(workspace):
    """Return a function that starts a command line in a subprocess, which teardown kills."""
    processes = []

    def start_command(line, **popen_options):
        command = [sys.executable, "-m", "amcbench", *line.split()]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        processes.append(subprocess.Popen(command, **pipes, **popen_options))
        return processes[-1]

    yield start_command
    for process in processes:
        process.kill()
        process.communicate()


@pytest.fixture(scope="session")
def trained_once(tmp_path_factory):
    directory = tmp_path_factory.mktemp("trained")
    (directory / "net.py").write_text(MOMENTS_SOURCE)
    generate_frames(seed=0).save(directory / "train.npz")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(directory)
        patch.setenv("AMCBENCH_CACHE", str(tmp_path_factory.mktemp("cache")))
        patch.setattr(sys, "path", sys.path.copy())
        fast_options = {"timing": False, "figures": False, "precision": "float32", "device": "cpu"}
        api.run("net.py:Moments", "train.npz", recipe="short", epochs=30, seeds=2, **fast_options)
    return directory


@pytest.fixture
def trained(trained_once, workspace):
    """Add `train.npz`, `net.py` and two trained seeds in `leaderboard` to the workspace."""
    return shutil.copytree(trained_once, workspace, dirs_exist_ok=True)
