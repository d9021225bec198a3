import os
from typing import NamedTuple
from unittest import mock

import pytest

from pulumi_gpufleet.cli import main


class Ran(NamedTuple):
    status: int
    out: str
    err: str


@pytest.fixture
def gpufleet(capfd):
    """Runs a command in this process, which saves its imports. `on` is a Project to run it against."""

    def run(*args, on=None, **env):
        where = ["--cwd", on.root] if on else []
        with (
            mock.patch.dict(os.environ, {**(on.env if on else {}), **env}),
            pytest.raises(SystemExit) as ended,
        ):
            main([str(arg) for arg in (*args, *where)])
        return Ran(ended.value.code, *capfd.readouterr())

    return run
