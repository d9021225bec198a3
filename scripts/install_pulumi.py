"""Makes `pulumi` available in TOOLS/bin: the one on PATH, else conda-forge's, else Pulumi's own download."""

import shutil
import subprocess
import sys
from pathlib import Path

CONDA_PACKAGES = ["pulumi-core", "pulumi-sdk-python"]


def install(tools: Path) -> Path:
    """Installs Pulumi, and returns the folder that holds the CLI and its Python language host."""
    conda = next(filter(None, map(shutil.which, ["micromamba", "mamba", "conda"])), None)
    if conda:
        channel = ["--override-channels", "--channel", "conda-forge"]
        create = [conda, "create", "--yes", "--quiet", "--prefix", str(tools / "conda"), *channel]
        if subprocess.run([*create, *CONDA_PACKAGES], stdout=subprocess.DEVNULL).returncode == 0:
            return tools / "conda" / "bin"

    from pulumi.automation import PulumiCommand

    try:
        return Path(PulumiCommand.install(root=str(tools / "pulumi")).command).parent
    except (OSError, subprocess.CalledProcessError) as error:
        sys.exit(
            f"Could not download Pulumi: {error}\n"
            "Install it (https://www.pulumi.com/docs/install/), or put micromamba on PATH, and try again."
        )


def main(tools: Path) -> None:
    """Links Pulumi's programs into TOOLS/bin, installing them first, unless there is a `pulumi` already."""
    links = tools / "bin"
    if shutil.which("pulumi") or (links / "pulumi").exists():
        return
    print("Installing Pulumi into", tools)
    programs = sorted(install(tools).glob("pulumi*"), reverse=True)  # the CLI last: it marks success
    links.mkdir(parents=True, exist_ok=True)
    # Only these are linked, because conda's folder has a Python of its own.
    for program in programs:
        (links / program.name).unlink(missing_ok=True)
        (links / program.name).symlink_to(program)


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve())
