import signal
import subprocess
import sys
from pathlib import Path

import pytest

# It starts as a background job under `nohup` does, with SIGTERM blocked as well.
SCRIPT = """
import signal, subprocess
for number in (signal.SIGHUP, signal.SIGINT, signal.SIGQUIT):
    signal.signal(number, signal.SIG_IGN)
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])

import tests.conftest

for name in ("HUP", "INT", "QUIT", "TERM"):
    print(-subprocess.run(["sh", "-c", f"ulimit -c 0; kill -{name} $$"]).returncode)
"""


@pytest.mark.slow
def test_signals_end_child_processes_however_the_suite_was_started():
    printed = subprocess.check_output([sys.executable, "-c", SCRIPT], cwd=Path(__file__).parents[1])
    assert list(map(int, printed.split())) == [signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM]
