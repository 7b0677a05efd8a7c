import errno
import json
import os
import platform
import shutil
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from amcbench import api
from amcbench.devices import configure_device
from toys import QUICK_ARGUMENTS, strip_timestamps

RUN_SMALL = f"run --models nets.py:Small {QUICK_ARGUMENTS}"


def test_run_writes_an_anonymous_record_a_timing_and_a_page(
    amcbench, workspace, records, monkeypatch
):
    monkeypatch.setenv("LOGNAME", "a-user")
    monkeypatch.setattr(platform, "node", lambda: "a-host")
    monkeypatch.setattr(socket, "gethostname", lambda: "a-host")
    result = amcbench(f"{RUN_SMALL} --device cpu")
    assert "nets.py:Small" in result.stdout
    assert "epoch 5/5" in result.stderr
    assert "\x1b" not in result.output
    [row] = json.loads(amcbench("leaderboard --format json").stdout)
    [timing] = (workspace / "leaderboard/results/timings").iterdir()
    trials = json.loads(timing.read_text())["trials_ms"]
    assert (len(trials), row["prediction_ms"]) == (5, pytest.approx(sum(trials) / 5))
    assert row["accuracy"] == records()[0]["test"]["accuracy"]
    assert row["dataset"].startswith("tones.npz@")
    stored = "".join(path.read_text() for path in workspace.glob("leaderboard/**/*.[jm][sd]*"))
    assert records()[0]["key"] in stored
    for private_text in workspace.parent.name, "a-user", "a-host":
        assert private_text not in stored
    assert (workspace / "leaderboard/checkpoints/.gitignore").read_text() == "*\n"


def test_finished_run_is_replaced_only_with_force(amcbench, workspace, records):
    amcbench(RUN_SMALL)
    initial_records = records()
    shutil.rmtree(workspace / "leaderboard/checkpoints")
    assert "Skipping 1 of 1" in amcbench(RUN_SMALL).stderr
    assert records() == initial_records
    amcbench(f"{RUN_SMALL} --force")
    assert records() != initial_records
    assert strip_timestamps(records()[0]) == strip_timestamps(initial_records[0])


def test_corrupt_record_is_backed_up_and_retrained(amcbench, workspace, records):
    amcbench(RUN_SMALL)
    [path] = (workspace / "leaderboard/results").glob("*.json")
    record = records()[0]
    path.write_text(json.dumps({**record, "test": {**record["test"], "accuracy": 0.123}}))
    assert "cannot be read" in amcbench(RUN_SMALL).stderr
    assert strip_timestamps(records()[0]) == strip_timestamps(record)
    assert "0.123" in path.with_suffix(".damaged").read_text()


def test_failed_run_does_not_stop_other_runs(amcbench, records):
    result = amcbench(f"run --models nets.py:Raises,nets.py:Small {QUICK_ARGUMENTS}", code=1)
    assert "ValueError: a bug in the model" in result.stderr
    assert "Traceback" not in result.output
    assert [record["model"]["label"] for record in records()] == ["nets.py:Small"]


@pytest.mark.parametrize(("name", "code"), [("SIGKILL", -signal.SIGKILL), ("SIGINT", 130)])
def test_interrupted_run_resumes_to_the_same_result(amcbench, start, records, name, code):
    command_line = f"run --models nets.py:Fragile {QUICK_ARGUMENTS} --no-timing --threads 1"
    process = start(command_line, env={**os.environ, "BREAK": name})
    assert "Traceback" not in process.communicate()[1]
    assert (process.returncode, records()) == (code, [])
    resume_log = amcbench(command_line).stderr
    assert "resuming" in resume_log
    assert "epoch 1/" not in resume_log
    amcbench(f"{command_line} --out uninterrupted")
    assert strip_timestamps(records()[0]) == strip_timestamps(records("uninterrupted")[0])


def test_full_disk_loses_one_epoch(amcbench, workspace, records, monkeypatch):
    write_bytes, is_resume_write = Path.write_bytes, []

    def write_until_disk_full(path, content):
        is_resume_write.append(".resume" in path.name)
        if sum(is_resume_write) > 2:
            write_bytes(path, content[:100])
            raise OSError(errno.ENOSPC, "No space left on device")
        return write_bytes(path, content)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "write_bytes", write_until_disk_full)
        assert "No space left on device" in amcbench(RUN_SMALL, code=1).stderr
    assert not list(workspace.rglob("*.part"))
    resume_log = amcbench(RUN_SMALL).stderr
    assert ("epoch 2/" in resume_log, "epoch 3/" in resume_log) == (False, True)
    amcbench(f"{RUN_SMALL} --out uninterrupted")
    assert strip_timestamps(records()[0]) == strip_timestamps(records("uninterrupted")[0])


def test_concurrent_commands_train_each_run_once(start, records):
    processes = [start(f"{RUN_SMALL} --seeds 3") for _ in range(2)]
    logs = "".join(process.communicate()[1] for process in processes)
    assert [process.returncode for process in processes] == [0, 0], logs
    assert sorted(record["spec"]["seed"] for record in records()) == [0, 1, 2]
    assert logs.count("finished, validation") == 3


def test_workers_match_serial_scores_and_isolate_a_crash(amcbench, records):
    result = amcbench(
        f"run --models nets.py:Dies,nets.py:Small {QUICK_ARGUMENTS} --jobs 2 --threads 1", 1
    )
    assert "SIGKILL" in result.stderr
    assert "epoch 5/5" in result.stderr
    amcbench(f"{RUN_SMALL} --threads 1 --out serial")
    assert list(map(strip_timestamps, records())) == list(map(strip_timestamps, records("serial")))


def test_retime_measures_saved_models_without_training(amcbench, workspace, records):
    amcbench(f"{RUN_SMALL} --threads 1 --device cpu")
    initial_records, command_line = (
        records(),
        "retime --models nets.py:Small --dataset tones.npz --device cpu",
    )
    amcbench(f"{command_line} --threads 2")
    assert len(list((workspace / "leaderboard/results/timings").iterdir())) == 2
    assert records() == initial_records
    assert "No run" in amcbench(f"{command_line} --split 6:2:2", code=2).stderr
    assert "timing on" in amcbench(f"{command_line} --split 8:1:1 --threads 2").stderr
    stderr = amcbench("retime", code=2).stderr
    assert "give its file with --models" in stderr
    assert "shows the times" not in stderr
    source = workspace / "nets.py"
    source.write_text(source.read_text().replace("* 100", "* -100"))
    assert "code has changed" in amcbench(command_line, code=2).stderr
    shutil.rmtree(workspace / "leaderboard/checkpoints")
    assert "--force" in amcbench(command_line, code=2).stderr


@pytest.mark.parametrize("edited_file", ["nets.py", "front.py"])
def test_retime_untrained_requires_unchanged_code(amcbench, workspace, edited_file):
    def is_timed_untrained():
        (path,) = (workspace / "leaderboard/results/timings").iterdir()
        return json.loads(path.read_text())["untrained"]

    (workspace / "front.py").write_text("def scaled(frames):\n    return frames * 100\n")
    amcbench(f"{RUN_SMALL} --preprocess front.py:scaled --threads 1 --device cpu --no-timing")
    command_line = "retime --models nets.py:Small+front.py:scaled --dataset tones.npz --threads 1"
    amcbench(f"{command_line} --untrained")
    assert not is_timed_untrained()
    shutil.rmtree(workspace / "leaderboard/checkpoints")
    stderr = amcbench(command_line, code=2).stderr
    assert "Name the --out that holds them" in stderr
    assert "To time it without weights, add --untrained." in stderr
    amcbench(f"{command_line} --untrained")
    assert is_timed_untrained()
    source = workspace / edited_file
    source.write_text(source.read_text().replace("* 100", "* -100"))
    assert "is not that of its record" in amcbench(f"{command_line} --untrained", code=2).stderr


def test_paper_recipe_warns_of_its_duration_on_cpu(amcbench):
    result = amcbench("run --models nets.py:Raises --dataset tones.npz --device cpu", code=1)
    assert "many hours" in result.stderr
    assert "--recipe strong" in result.stderr


def test_split_ratio_creates_a_separate_table(amcbench):
    amcbench(f"{RUN_SMALL} --no-timing")
    amcbench(f"{RUN_SMALL} --no-timing --split 6:2:2")
    rows = json.loads(amcbench("leaderboard --format json").stdout)
    assert {(row["split"], row["test_frames"], row["rank"]) for row in rows} == {
        ("8:1:1", 60, 1),
        ("6:2:2", 120, 1),
    }


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--models mcldn", "Did you mean 'mcldnn'?"),
        ("--models tcn_gru:kernal=3", "Did you mean 'kernel'?"),
        ("--models tcn_gru:kernel=big", "must be a whole number"),
        ("--preprocess svd", "No preprocessor is named 'svd'"),
        ("--recipe shrot", "Did you mean 'short'?"),
        ("--device cuda:99", "is not available"),
        ("--paper tcn_gru --models cnn2", "Leave out --models"),
        ("--gpus 2", "Add --slurm"),
    ],
)
def test_invalid_option_prints_one_line_and_writes_nothing(amcbench, workspace, options, message):
    [error_line] = amcbench(f"run {options}", code=2).stderr.splitlines()
    assert message in error_line
    assert not (workspace / "leaderboard").exists()


def test_help_and_leaderboard_do_not_import_torch(amcbench):
    amcbench(RUN_SMALL)
    script = (
        "import sys; from amcbench.cli import main\n"
        "for command_line in ['--help'], ['run', '--help'], ['leaderboard', '--no-figures']:\n"
        "    main(command_line, standalone_mode=False)\n"
        "sys.exit('torch' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", script], capture_output=True).returncode == 0


@pytest.mark.parametrize("force", ["", "--force"])
def test_newer_record_format_is_not_modified(amcbench, workspace, records, force):
    amcbench(f"{RUN_SMALL} --no-timing")
    [path] = (workspace / "leaderboard/results").glob("*.json")
    path.write_text(newer := json.dumps({**records()[0], "format": 99}))
    assert "Upgrade amcbench" in amcbench(f"{RUN_SMALL} {force}", code=2).stderr
    assert (path.read_text(), list(path.parent.glob("*.damaged"))) == (newer, [])


def interrupt_on_rename(patch, suffix, count=1, after=False):
    """Raise KeyboardInterrupt at the `count`-th rename to a path with `suffix`."""
    replace, renamed_paths = Path.replace, []

    def replace_or_interrupt(source, target):
        renamed_paths.extend(
            [target] * (target.suffix == suffix and target.parent.name != "papers")
        )
        if len(renamed_paths) == count and not after:
            raise KeyboardInterrupt
        replace(source, target)
        if len(renamed_paths) == count:
            raise KeyboardInterrupt

    patch.setattr(Path, "replace", replace_or_interrupt)


@pytest.mark.parametrize("suffix", [".pending", ".json", ".safetensors"])
def test_interrupted_force_leaves_a_record_with_matching_weights(
    amcbench, workspace, records, monkeypatch, suffix
):
    command_line = f"run --models nets.py:Moody {QUICK_ARGUMENTS} --no-timing"
    amcbench(command_line)
    first_accuracy = records()[0]["test"]["accuracy"]
    with monkeypatch.context() as patch:
        patch.setenv("MOOD", "1")
        interrupt_on_rename(patch, suffix, after=True)
        amcbench(f"{command_line} --force", code=130)
    accuracy = records()[0]["test"]["accuracy"]
    assert (accuracy == first_accuracy) == (suffix == ".pending")
    evaluation = api.evaluate("nets.py:Moody", "tones.npz", impair="gain")
    assert evaluation["unimpaired"][0] == pytest.approx(accuracy)


def test_interrupted_force_resumes_and_removes_temporary_files(amcbench, workspace, monkeypatch):
    monkeypatch.setattr("amcbench.runs.execute.MAX_RESTARTS", 0)  # Each run saves twice.
    command_line = f"{RUN_SMALL} --no-timing --seeds 3 --epochs 2"
    amcbench(command_line)
    with monkeypatch.context() as patch:
        interrupt_on_rename(patch, ".resume", count=4)
        amcbench(f"{command_line} --force", code=130)
    for name in "results/.a.json", "results/timings/.b.json", ".README.md", "pages/x/.c.md":
        (temporary_path := workspace / f"leaderboard/{name}.0123abcd.part").parent.mkdir(
            exist_ok=True
        )
        temporary_path.touch()
    resume_log = amcbench(f"{command_line} --force").stderr
    assert ("Runs to train: 2" in resume_log, "seed 1: resuming" in resume_log) == (True, True)
    assert not list(workspace.rglob("*.part"))
    assert "Runs to train: 3" in amcbench(f"{command_line} --force").stderr


def test_precision_defaults_to_float32_for_paper_recipe_and_existing_rows_keep_theirs(
    amcbench, records, monkeypatch
):
    monkeypatch.setattr("amcbench.runs.plan.get_default_precision", lambda *_: "bfloat16")
    command_line = f"{RUN_SMALL} --no-timing --epochs 1"
    amcbench(f"{command_line} --recipe paper --precision bfloat16")
    amcbench(f"{command_line} --recipe paper")
    assert {record["spec"]["recipe"]["precision"] for record in records()} == {
        "float32",
        "bfloat16",
    }
    amcbench(f"{command_line} --precision float32 --out other")
    assert "Skipping 1 of 2" in amcbench(f"{command_line} --seeds 2 --out other").stderr
    assert {record["spec"]["recipe"]["precision"] for record in records("other")} == {"float32"}


def test_non_finite_logits_count_as_incorrect_and_are_reported(amcbench, workspace, records):
    (workspace / "nan.py").write_text(
        "from nets import Small\nclass Net(Small):\n    def forward(self, x):\n"
        "        return super().forward(x) * (float('nan') if len(x) == 60 else 1)"
    )
    assert (
        "60 frames were not finite"
        in amcbench(f"run --models nan.py:Net {QUICK_ARGUMENTS} --no-timing").stdout
    )
    assert records()[0]["test"]["accuracy"] == records()[0]["validation"]["accuracy"] == 0


def test_stdout_is_utf8_under_a_legacy_code_page(start):
    process = start("list", env={**os.environ, "PYTHONIOENCODING": "cp1252"}, encoding="utf-8")
    assert "π" in process.communicate()[0]


def test_paired_cpu_runs_match_serial_scores(amcbench, records, monkeypatch):
    command_line = (
        f"run --models nets.py:Small,nets.py:Dies {QUICK_ARGUMENTS} --epochs 2 --no-timing"
    )
    monkeypatch.setattr("amcbench.runs.scheduler._PAIRING_MIN_FRAMES", 900)
    with configure_device(torch.device("cpu"), 2):
        assert "SIGKILL" in amcbench(f"{command_line} --device cpu", code=1).stderr
        amcbench(f"{command_line} --device cpu --models nets.py:Small --out serial")
    assert list(map(strip_timestamps, records())) == list(map(strip_timestamps, records("serial")))
