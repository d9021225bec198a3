"""What distance costs a deploy to many SSH hosts."""

from collections.abc import Iterator
from contextlib import ExitStack
from statistics import median

from benchmarks import stacks
from benchmarks.report import Row, ratio_row
from tests.rigs.latency import Relay
from tests.rigs.sshd import SshHost

HOSTS = 32
LATENCY = 0.05


def run() -> Iterator[Row]:
    with stacks.scratch() as folder, ExitStack() as started:
        hosts = [started.enter_context(SshHost(folder / str(number))) for number in range(HOSTS)]
        relays = [started.enter_context(Relay(host.port)) for host in hosts]
        listed = [host.config(port=relay.port) for host, relay in zip(hosts, relays, strict=True)]
        project = started.enter_context(
            stacks.stack({"fleets": {"lab": {"ssh_config": {"hosts": listed}}}}, {})
        )
        stacks.up(project, "--skip-preview")

        def idle_up(latency: float) -> float:
            for relay in relays:
                relay.latency, relay.connections = latency, 0
            taken = stacks.up(project, "--expect-no-changes")
            assert all(relay.connections for relay in relays), "a host was not asked"
            assert [node["status"] for node in project.nodes.values()] == ["idle"] * HOSTS
            return taken

        near, far = stacks.in_turns(lambda: idle_up(0), lambda: idle_up(LATENCY))
    case = f"{HOSTS} SSH hosts, {LATENCY * 1000:.0f} ms away: up, no change"
    yield ratio_row(case, median(far), "no latency", median(near), 1.5)
