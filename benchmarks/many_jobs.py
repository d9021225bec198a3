"""What the number of jobs costs a first deploy to SSH hosts."""

from collections.abc import Iterator
from contextlib import ExitStack
from statistics import median
from typing import Any

from benchmarks import stacks
from benchmarks.report import Row, ratio_row
from tests.rigs.sshd import SshHost

HOSTS = 4
JOB = {"commands": ["exec sleep 600"], "resources": {"cpu": "1..", "memory": "1MB.."}}


def run() -> Iterator[Row]:
    def matrix(members: int) -> float:
        return _first_up({"sweep": JOB | {"matrix": {"SEED": f"1..{members}"}}}, members)

    def named(count: int) -> float:
        return _first_up({f"job-{n}": JOB | {"env": {"SEED": str(n)}} for n in range(count)}, count)

    few, many = stacks.in_turns(lambda: matrix(10), lambda: matrix(1000))
    yield ratio_row("A matrix of 1,000 members: up", median(many), "10 members", median(few), 2)
    few, many = stacks.in_turns(lambda: named(20), lambda: named(500))
    yield ratio_row("500 named jobs: up", median(many), "20 jobs", median(few), 3)


def _first_up(jobs: dict[str, Any], count: int) -> float:
    """Times an `up` that fills the hosts' blocks and queues the other jobs. It prints the full outputs."""
    with stacks.scratch() as folder, ExitStack() as started:
        hosts = [started.enter_context(SshHost(folder / str(number))) for number in range(HOSTS)]
        fleet = {"ssh_config": {"hosts": [host.config() for host in hosts]}, "blocks": 2}
        project = started.enter_context(stacks.stack({"fleets": {"lab": fleet}, "jobs": jobs}, {}))
        taken = stacks.up(project)
        placed = [job for job in project.jobs.values() if job["status"] == "running" or job["queued_on"]]
        assert len(placed) == count, f"{len(placed)} of {count} jobs run or are queued"
        return taken
