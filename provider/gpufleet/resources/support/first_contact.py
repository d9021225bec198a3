"""Makes the first contact with new machines, those that an interrupted `up` bought among them."""

from collections.abc import Mapping, Sequence
from functools import partial

from gpufleet.clock import wait_until
from gpufleet.clouds.errors import InUse
from gpufleet.clouds.launch.host_keys import KEY_SECONDS, Contact, HostKeyChecks, WrongKey
from gpufleet.model.access import Keyring
from gpufleet.model.cloud import Account, Machine
from gpufleet.model.desired import Timeouts
from gpufleet.model.nodes import Node, ProbeFailed, ProbeOk
from gpufleet.model.orders import LaunchedNode
from gpufleet.parallel import in_parallel
from gpufleet.planning.nodes.booting import boot_seconds
from gpufleet.planning.nodes.routes import account_of, cloud_route, with_pinned_key
from gpufleet.resources.support.base import log, noting
from gpufleet.resources.support.session import Session
from gpufleet.text import format_all_names

_POLL_SECONDS = 1  # the nodes that are waited for share their listings


def probe_machine(
    session: Session,
    keys: Keyring,
    timeouts: Timeouts,
    machine: Machine,
    account: Account,
    host_key: str | None = None,
) -> Contact | ProbeFailed:
    """Probes a booting machine. A refusal means not yet: sshd can be up before our key is in place."""
    from gpufleet.hosts.probe import probe_host

    route = cloud_route(machine, account)
    if route is None:
        return ProbeFailed("it has no address")
    probe = probe_host(with_pinned_key(route, host_key), keys, timeouts.connect, session.open_transport)
    return (probe.route, probe.report.facts) if isinstance(probe, ProbeOk) else probe


def await_contacts(
    session: Session,
    nodes: Sequence[Node],
    accounts: Mapping[str, Account],
    keys: Keyring,
    timeouts: Timeouts,
    faults: list[str],
) -> dict[str, LaunchedNode | WrongKey]:
    """Waits for nodes that an interrupted `up` bought, and checks their host keys. Returns them by uid.

    One that never answers is left out, and counts as unreachable.
    """
    clock, found = session.clock, dict[str, LaunchedNode | WrongKey]()
    checks = HostKeyChecks(session.clouds(accounts), clock, len(nodes))

    def is_settled(node: Node, deadline: float) -> bool:
        assert node.machine and node.offer
        account = account_of(node, accounts[node.backend])
        machine = session.find_machine(account, node.machine.owner, node.machine.ref, True, _POLL_SECONDS)
        if machine is None or machine.state != "running":
            return machine is None or machine.state != "pending" or clock.now() >= deadline
        (machine,) = session.cloud(account).retrying(InUse).finish_boot([machine])
        if node.bare:
            found[node.uid] = LaunchedNode(machine, node.offer)
            return True
        probe = partial(probe_machine, session, keys, timeouts, machine, account)
        if isinstance(contact := probe(None), ProbeFailed):
            return clock.now() >= deadline
        checked = checks.check(machine, contact, probe)
        if isinstance(checked, WrongKey):
            found[node.uid] = checked
        elif checked:
            found[node.uid] = LaunchedNode(machine, node.offer, *checked)
        return bool(checked)

    def await_one(node: Node) -> None:
        assert node.machine
        deadline = node.machine.launched_at + boot_seconds(timeouts, node.machine)
        seconds = max(0.0, deadline - clock.now()) + 2 * KEY_SECONDS
        with noting(faults):
            wait_until(lambda: is_settled(node, deadline), clock, seconds)

    if nodes:
        log(f"Waiting for {format_all_names(node.name for node in nodes)}, which an earlier run bought")
    in_parallel(await_one, nodes)
    if note := checks.note(node.machine for node in nodes if node.machine):
        log(note)
    return found
