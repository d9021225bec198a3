"""Finding and ending the processes that a test host left, by their ids."""

import os
import signal
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Process:
    pid: int
    parent: int
    name: str

    def words(self, file):
        """Returns the entries of its `cmdline` or `environ`, or none once it is gone."""
        try:
            return os.fsdecode(Path(f"/proc/{self.pid}/{file}").read_bytes()).split("\0")
        except OSError:
            return []


def _read(pid):
    try:
        head, _, tail = Path(f"/proc/{pid}/stat").read_text(errors="replace").rpartition(") ")
    except OSError:
        return None
    if not tail or tail.startswith("Z"):
        return None
    return Process(int(pid), int(tail.split()[1]), head.partition("(")[2])


def families(is_root):
    """Returns the live processes that `is_root` picks and all their descendants, but never this process."""
    everyone = [_read(pid) for pid in os.listdir("/proc") if pid.isdigit() and int(pid) != os.getpid()]
    everyone = [process for process in everyone if process]
    found = {process.pid: process for process in everyone if is_root(process)}
    while children := {p.pid: p for p in everyone if p.parent in found and p.pid not in found}:
        found.update(children)
    return list(found.values())


def end(processes):
    for process in processes:
        with suppress(ProcessLookupError):
            os.kill(process.pid, signal.SIGKILL)
    wait_until(lambda: not any(_read(process.pid) for process in processes), "killed processes to end")


def wait_until(condition, what, seconds=60):
    """Returns the condition's first true value. It polls often at first, since most waits are short."""
    began = time.monotonic()
    while not (result := condition()):
        if (waited := time.monotonic() - began) > seconds:
            raise TimeoutError(f"waited {seconds} s for {what}")
        time.sleep(min(0.001 + waited / 10, 0.02))
    return result
