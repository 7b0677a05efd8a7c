"""Tests against a real SLURM, which the test starts on loopback."""

import getpass
import os
import shutil
import socket
import subprocess
import tempfile
import time
from pathlib import Path

import pytest
import submitit  # noqa: F401 (it closes all log handlers, so it must load before Keras adds one)

from toys import NETS_SOURCE, QUICK_ARGUMENTS, strip_timestamps

pytestmark = pytest.mark.skipif(
    not all(map(shutil.which, ["slurmctld", "slurmd", "munged", "sbatch"])) or os.geteuid() != 0,
    reason="needs SLURM, munge and root",
)

SLURM_CONF_TEMPLATE = """
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort={ports[0]}
SlurmdPort={ports[1]}
SlurmUser={user}
AuthInfo=socket={directory}/munge.socket,cred_expire=5
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=batch_sched_delay=0,sched_interval=1
SlurmdParameters=config_overrides
StateSaveLocation={directory}
SlurmdSpoolDir={directory}
SlurmctldPidFile={directory}/slurmctld.pid
SlurmdPidFile={directory}/slurmd.pid
MailProg=/bin/true
NodeName=node NodeHostname={host} NodeAddr=127.0.0.1 CPUs=2 RealMemory=4096
PartitionName=toy Nodes=node Default=YES State=UP
"""

# On its first start, seed 0's job signals itself after an epoch, as SLURM does to pre-empt.
PREEMPTED_MODEL = """
import time

class PreEmpted(Small):
    def forward(self, frames):
        first_start = "SLURM_RESTART_COUNT" not in os.environ
        if self.training and os.environ.get("SLURM_ARRAY_TASK_ID") == "0" and first_start:
            self.steps = getattr(self, "steps", 0) + 1
            if self.steps == 12:
                os.system("scancel --signal=USR2 $SLURM_ARRAY_JOB_ID'_0'")
                time.sleep(60)
        return super().forward(frames)
"""


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def run_command(*command):
    return subprocess.run(command, capture_output=True, text=True).stdout.strip()


def wait_until(condition):
    for _ in range(300):
        if condition():
            return
        time.sleep(0.1)
    raise TimeoutError


@pytest.fixture
def cluster(monkeypatch):
    # A socket's path must be short.
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as name:
        directory, daemons = Path(name), []
        (directory / "key").write_bytes(os.urandom(64))
        host, ports = socket.gethostname().partition(".")[0], (find_free_port(), find_free_port())
        slurm_conf = SLURM_CONF_TEMPLATE.format(
            host=host, ports=ports, user=getpass.getuser(), directory=name
        )
        (directory / "slurm.conf").write_text(slurm_conf)
        monkeypatch.setenv("SLURM_CONF", str(directory / "slurm.conf"))
        file_options = [f"--{kind}-file={name}/{kind}" for kind in ("key", "pid", "seed")]
        try:
            daemons.append(
                subprocess.Popen(["munged", "-Ff", f"--socket={name}/munge.socket", *file_options])
            )
            wait_until((directory / "munge.socket").exists)
            daemons.append(subprocess.Popen(["slurmctld", "-D"]))
            daemons.append(subprocess.Popen(["slurmd", "-D", "-N", "node"]))
            wait_until(lambda: run_command("sinfo", "--noheader", "--format=%T") == "idle")
            yield
            run_command("scancel", "--partition=toy")
        finally:
            for daemon in reversed(daemons):
                daemon.terminate()
                daemon.wait()


def test_slurm_array_resumes_after_preemption_and_resubmits_only_missing_runs(
    cluster, amcbench, workspace, records
):
    (workspace / "nets.py").write_text(NETS_SOURCE + PREEMPTED_MODEL)
    grid = f"{QUICK_ARGUMENTS} --seeds 2 --threads 1 --precision float32"
    slurm = f"{grid} --slurm --gpus 0 --time 5 --memory 1 --partition"
    assert "SLURM refused" in amcbench(f"run --models nets.py:Small {slurm} absent", 2).stderr

    assert "Submitted 2 runs" in amcbench(f"run --models nets.py:PreEmpted {slurm} toy").stderr
    logs = "".join(path.read_text() for path in workspace.glob("leaderboard/*/slurm/*.out"))
    assert "seed 0: resuming" in logs
    # Had submitit's exit been taken for a failed run, the first start would have completed too.
    assert "Exiting gracefully after preemption" in logs
    assert logs.count("Job completed successfully") == 2
    assert len(list(workspace.glob("leaderboard/results/timings/*"))) == 2
    amcbench(f"run --models nets.py:PreEmpted {grid} --device cpu --out local")
    assert list(map(strip_timestamps, records())) == list(map(strip_timestamps, records("local")))

    stderr = amcbench(f"run --models nets.py:PreEmpted,nets.py:Dies {slurm} toy", code=1).stderr
    assert "Skipping 2 of 4" in stderr
    assert stderr.count("was cancelled or killed") == 2
