import os
import pwd
import shutil
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import pytest

from pulumi_gpufleet.cli import main

CACHING_PULUMI = """#!/bin/sh
case "$*" in *"stack export"*) ;; *) exec "{real}" "$@" ;; esac
key=$(echo "$* $PULUMI_CONFIG_PASSPHRASE" | cat - "{project.folder}"/state/.pulumi/stacks/*/*.json | cksum)
file="{folder}/$key"
[ -e "$file" ] || {{ "{real}" "$@" >"$file.new" && mv "$file.new" "$file"; }} || exit
cat "$file"
"""


class Result(NamedTuple):
    status: int
    out: str
    err: str


@pytest.fixture
def gpufleet(capfd, monkeypatch, tmp_path_factory):
    """Runs a command in this process, which saves its imports. `on` is a Project to run it against."""
    if Path.home() == Path(pwd.getpwuid(os.getuid()).pw_dir):  # or this machine's ssh_config would count
        monkeypatch.setenv("HOME", str(tmp_path_factory.mktemp("home")))

    def run(*args, on=None, **env):
        where = ["--cwd", on.root] if on else []
        with (
            mock.patch.dict(os.environ, {**(on.env if on else {}), **env}),
            pytest.raises(SystemExit) as ended,
        ):
            main([str(arg) for arg in (*args, *where)])
        return Result(ended.value.code, *capfd.readouterr())

    return run


@pytest.fixture(scope="session")
def cache_exports():
    """Returns a function that makes a Project's `pulumi` repeat an export while the state is the same.

    Each export derives the passphrase's key anew, which is most of the time that a command takes.
    """

    def install(project):
        folder = project.folder / "export-cache"
        folder.mkdir()
        real = shutil.which("pulumi", path=project.env["PATH"])
        (folder / "pulumi").write_text(CACHING_PULUMI.format(real=real, folder=folder, project=project))
        (folder / "pulumi").chmod(0o755)
        project.env["PATH"] = f"{folder}{os.pathsep}{project.env['PATH']}"

    return install
