import socket
import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks import install_peers, slurm

ROOT = Path(__file__).parents[2]


def test_it_says_when_slurm_is_not_installed(monkeypatch, tmp_path):
    monkeypatch.setattr(slurm, "SLURM", tmp_path)
    with pytest.raises(slurm.SlurmUnavailable, match="not installed"):
        slurm.run_jobs(["true"], 1)


def test_it_starts_nothing_where_there_is_a_network(monkeypatch):
    monkeypatch.setattr(slurm, "is_installed", lambda _: True)
    monkeypatch.setattr(socket, "if_nameindex", lambda: [(1, "lo"), (2, "eth0")])
    with pytest.raises(slurm.SlurmUnavailable, match="scripts/isolated"):
        slurm.run_jobs(["true"], 1)


def test_the_benchmarks_go_on_where_there_is_no_apt(monkeypatch, tmp_path, capsys):
    monkeypatch.setattr(install_peers, "SLURM", tmp_path / "slurm")
    monkeypatch.setenv("PATH", str(tmp_path))
    install_peers.INSTALLERS["slurm"]()
    assert "Going on without Slurm" in capsys.readouterr().err
    assert not install_peers.is_installed(tmp_path / "slurm")


@pytest.mark.slow
def test_each_job_runs_on_a_gpu_of_its_own(tmp_path):
    if not install_peers.is_installed(install_peers.SLURM) or len(socket.if_nameindex()) > 1:
        pytest.skip("needs root, and the Slurm that scripts/prepare-test-tools fetches")
    command = f"echo $CUDA_VISIBLE_DEVICES >> {tmp_path}/gpus; sleep 1"
    script = f"from benchmarks.slurm import run_jobs; run_jobs([{command!r}] * 3, 3)"
    # In a namespace of its own, since it adds an address.
    subprocess.run([ROOT / "scripts/isolated", sys.executable, "-c", script], cwd=ROOT, check=True)
    assert sorted((tmp_path / "gpus").read_text().split()) == ["0", "1", "2"]
