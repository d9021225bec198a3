"""Installs the peers under .tools/peers. It needs the network, so it runs outside the closed namespace."""

import shutil
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

PEERS = Path(__file__).resolve().parents[1] / ".tools/peers"
DSTACK, OPENTOFU = PEERS / "dstack", PEERS / "opentofu"
DSTACK_VERSION, OPENTOFU_VERSION, AWS_PROVIDER_VERSION = "0.22.5", "1.11.5", "6.46.0"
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


def main() -> None:
    uv = Path(sys.executable).with_name("uv")
    packages = [f"dstack[server,aws]=={DSTACK_VERSION}", "sentry-sdk<3"]
    _install(
        DSTACK,
        [uv, "venv", "--quiet", "--python", sys.executable, DSTACK],
        [uv, "pip", "install", "--quiet", "--compile-bytecode", "--python", DSTACK, *packages],
    )
    if conda := next(filter(None, map(shutil.which, ["micromamba", "mamba", "conda"])), None):
        packages = [f"opentofu={OPENTOFU_VERSION}", f"terraform-provider-aws={AWS_PROVIDER_VERSION}"]
        channel = ["--override-channels", "--channel", "conda-forge"]
        _install(OPENTOFU, [conda, "create", "--yes", "--quiet", "--prefix", OPENTOFU, *channel, *packages])


if __name__ == "__main__":
    main()
