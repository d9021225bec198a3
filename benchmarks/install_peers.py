"""Installs the peers under .tools/peers. It needs the network, so it runs outside the closed namespace."""

import argparse
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path

PEERS = Path(__file__).resolve().parents[1] / ".tools/peers"
DSTACK, OPENTOFU, SLURM = PEERS / "dstack", PEERS / "opentofu", PEERS / "slurm"
DSTACK_VERSION, OPENTOFU_VERSION, AWS_PROVIDER_VERSION = "0.22.5", "1.11.5", "6.46.0"
SLURM_PACKAGES = ("slurmctld", "slurmd", "slurm-client", "slurm-wlm-basic-plugins", "munge")
_COMPLETE = ".installed"


def is_installed(folder: Path) -> bool:
    return (folder / _COMPLETE).exists()


def _install(folder: Path, *commands: Sequence[str | Path]) -> None:
    if is_installed(folder):
        return
    print("Installing", folder, file=sys.stderr)
    shutil.rmtree(folder, ignore_errors=True)
    for command in commands:
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    (folder / _COMPLETE).touch()


def _install_dstack() -> None:
    uv = Path(sys.executable).with_name("uv")
    packages = [f"dstack[server,aws]=={DSTACK_VERSION}", "sentry-sdk<3"]
    _install(
        DSTACK,
        [uv, "venv", "--quiet", "--python", sys.executable, DSTACK],
        [uv, "pip", "install", "--quiet", "--compile-bytecode", "--python", DSTACK, *packages],
    )


def _install_opentofu() -> None:
    if conda := next(filter(None, map(shutil.which, ["micromamba", "mamba", "conda"])), None):
        packages = [f"opentofu={OPENTOFU_VERSION}", f"terraform-provider-aws={AWS_PROVIDER_VERSION}"]
        channel = ["--override-channels", "--channel", "conda-forge"]
        _install(OPENTOFU, [conda, "create", "--yes", "--quiet", "--prefix", OPENTOFU, *channel, *packages])


def _install_slurm() -> None:
    """Unpacks Debian's Slurm, with the libraries that this machine lacks, or says why it can't.

    Installing the packages would add users and start services.
    """
    if is_installed(SLURM):
        return
    try:
        plan = _apt_get("install", "--simulate", "--no-install-recommends", *SLURM_PACKAGES)
        missing = {line.split()[1] for line in plan.splitlines() if line.startswith("Inst ")}
        with tempfile.TemporaryDirectory() as downloads:
            _apt_get("download", *sorted({*SLURM_PACKAGES, *missing}), cwd=downloads)
            PEERS.mkdir(parents=True, exist_ok=True)
            files = Path(downloads).glob("*.deb")
            _install(SLURM, *(["dpkg", "--extract", str(file), str(SLURM)] for file in files))
    except (OSError, subprocess.CalledProcessError) as error:
        reason = getattr(error, "stderr", None) or str(error)
        print(f"Going on without Slurm: {reason.strip()}", file=sys.stderr)


def _apt_get(*args: str, cwd: str | None = None) -> str:
    return subprocess.run(["apt-get", *args], cwd=cwd, check=True, capture_output=True, text=True).stdout


INSTALLERS: dict[str, Callable[[], None]] = {
    "dstack": _install_dstack,
    "opentofu": _install_opentofu,
    "slurm": _install_slurm,
}


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.install_peers", description=__doc__)
    parser.add_argument("peers", nargs="+", choices=INSTALLERS)
    for name in parser.parse_args().peers:
        INSTALLERS[name]()


if __name__ == "__main__":
    main()
