"""Starts the nodes that have switched off, and keeps the others on, so that Offers can read them all."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace

from gpufleet.clock import wait_until
from gpufleet.clouds.errors import InUse
from gpufleet.errors import GpufleetError
from gpufleet.hosts.errors import HostError, HostKeyChanged, Unreachable
from gpufleet.model.access import Keyring, Route
from gpufleet.model.cloud import Account, Machine
from gpufleet.model.desired import ArchiveSettings, Timeouts
from gpufleet.model.nodes import Node
from gpufleet.model.waking import MayBeOff
from gpufleet.parallel import in_parallel
from gpufleet.planning.nodes.booting import boot_seconds
from gpufleet.planning.nodes.power import is_of_last_stop, needs_waking
from gpufleet.planning.nodes.routes import account_of, cloud_route, with_earlier_pin
from gpufleet.resources.support.base import Props, Provider, Resource, log, pack
from gpufleet.resources.support.session import LISTING_SECONDS, Session
from gpufleet.text import format_duration, format_names

_LISTING_LAG_SECONDS = 30  # for this long, a machine that is starting may be listed as stopped
_TRANSITION_SECONDS = 60  # and for this long, one that shuts down or boots as running, with no sshd
_POLL_SECONDS = 1  # the nodes that are waited for share their listings


@dataclass(frozen=True)
class WakeArgs:
    owner: str
    timeouts: Timeouts = Timeouts()
    archive: ArchiveSettings | None = None
    preview: bool = False  # which holds no node


@dataclass(frozen=True)
class WakePlan:
    to_start: MayBeOff = MayBeOff()
    archived: tuple[str, ...] = ()  # the uids of those that are off, and have all their runs in the bucket


@dataclass(frozen=True)
class WakeResult:
    started_at: float = 0.0
    failures: dict[str, str] = field(default_factory=dict)  # by uid


class WakeProvider(Provider[WakeArgs]):
    """What it can't do is no fault of its own: Offers finds the same cloud down, or the same node off."""

    args_type = WakeArgs

    def decide(self, old: Props[WakeArgs] | None, new: Props[WakeArgs]) -> dict[str, str]:
        given = new.need("given", MayBeOff)
        nodes = _Nodes(self.session, new.args, given.accounts, new.keys)
        off = list(filter(None, in_parallel(nodes.hold_or_find_off, given.nodes)))
        archived = _archived(self.session, off, new.args)
        unread = tuple(node for node in off if node.uid not in archived)
        accounts = {node.backend: given.accounts[node.backend] for node in unread}
        return {"decision": pack(WakePlan(MayBeOff(unread, accounts), archived))}

    def has_work(self, old: Props[WakeArgs], new: Props[WakeArgs]) -> bool:
        return bool(new.need("decision", WakePlan).to_start.nodes)

    def apply(self, old: Props[WakeArgs] | None, new: Props[WakeArgs]) -> str:
        off = new.need("decision", WakePlan).to_start
        now, nodes = self.session.clock.now(), _Nodes(self.session, new.args, off.accounts, new.keys)
        return pack(WakeResult(now, nodes.start(off.nodes)))


def _archived(session: Session, off: Sequence[Node], args: WakeArgs) -> tuple[str, ...]:
    """Returns the uids of the nodes that noted, as they went off, that the bucket has all their runs."""
    machines = {node.uid: node.machine for node in off if node.machine and node.machine.node_identity}
    if not (machines and args.archive and args.archive.is_bucket):
        return ()
    from gpufleet.archive.machines import power_off_times

    with suppress(GpufleetError):  # they are then read as any other
        noted = power_off_times(session.archive(args.archive), args.owner, machines)
        return tuple(uid for uid, at in noted.items() if is_of_last_stop(at, machines[uid]))
    return ()


@dataclass(frozen=True)
class _Nodes:
    """The calls to a stack's nodes and their clouds."""

    session: Session
    args: WakeArgs
    accounts: dict[str, Account]
    keys: Keyring
    refusals: dict[str, str] = field(default_factory=dict)  # by uid, the changed host keys
    routes: dict[str, Route] = field(default_factory=dict)  # by uid, those that were tried last

    def hold_or_find_off(self, node: Node) -> Node | None:
        """Holds the node, or returns it with its machine if that is off."""
        with suppress(GpufleetError):
            if not self.args.preview:
                self._settle(node)
            machine = self._machine(node)
            if machine and needs_waking(node, machine):
                return replace(node, machine=machine)
        return None

    def _settle(self, node: Node) -> None:
        """Waits until the node is held or is not running, since it may be on its way up or down."""
        machine, seconds = self._machine(node), self._boot_seconds(node)
        if machine and machine.state == "running":
            try:
                if self._hold(node, machine):
                    return
            except HostError as error:
                if not isinstance(error, Unreachable) or not (node.reachable or node.unread):
                    return
                seconds = seconds if node.unread else _TRANSITION_SECONDS
        elif machine is None or machine.state != "pending" or node.status == "provisioning":
            return
        wait_until(lambda: self._try_to_hold(node), self.session.clock, seconds)

    def start(self, nodes: Sequence[Node]) -> dict[str, str]:
        """Starts the nodes, and waits until they are held. Returns why some are still off."""
        clock = self.session.clock

        def start(node: Node) -> str:
            assert node.ref
            try:
                cloud = self.session.cloud(self.accounts[node.backend])
                cloud.retrying(InUse, seconds=self._boot_seconds(node)).start(node.ref)
            except GpufleetError as error:
                return str(error)
            return ""

        def await_boot(node: Node, began: float) -> str:
            assert node.ref
            seconds = self._boot_seconds(node)
            left = began + seconds - clock.now()
            try:
                wait_until(lambda: self._try_to_hold(node, began + _LISTING_LAG_SECONDS), clock, left)
                if node.uid in self.session.holds:
                    return ""
                if (machine := self._machine(node)) is None or machine.state not in ("pending", "running"):
                    return (machine and machine.reason) or "it stopped again"
                # Or it might bill on, with nobody to read it.
                self.session.cloud(self.accounts[node.backend]).stop([node.ref])
                silence = f"it did not answer within timeouts.boot ({format_duration(seconds)})"
                return self.refusals.get(node.uid, silence)
            except GpufleetError as error:
                return str(error)

        if nodes:
            log(f"Starting {format_names(node.name for node in nodes)}, to read the runs that ended there")
        # All start before any is waited for, or those past the number of threads would boot in turns.
        failures = dict(zip((node.uid for node in nodes), in_parallel(start, nodes), strict=True))
        started, began = [node for node in nodes if not failures[node.uid]], clock.now()
        self.session.forget_listings()
        outcomes = in_parallel(lambda node: await_boot(node, began), started)
        failures.update(zip((node.uid for node in started), outcomes, strict=True))
        self._await_startups([node for node in started if not failures[node.uid]])
        self.session.forget_listings()
        return {uid: failure for uid, failure in failures.items() if failure}

    def _await_startups(self, nodes: Sequence[Node]) -> None:
        """Waits for the nodes' start-ups, so that Offers plans with their health."""
        from gpufleet.resources.support.startups import StartingNode, await_startups

        starting = [
            StartingNode(node.name, node.machine, self.accounts[node.backend], self.routes[node.uid])
            for node in nodes
            if node.machine
        ]
        await_startups(self.session, starting, self.keys, self.args.timeouts)

    def _boot_seconds(self, node: Node) -> int:
        assert node.machine
        return boot_seconds(self.args.timeouts, node.machine)

    def _try_to_hold(self, node: Node, starting_until: float = 0.0) -> bool:
        """Tries to hold the node, and returns whether to stop trying.

        Until the given time, one that is listed as stopped may be starting.
        """
        with suppress(GpufleetError):
            machine = self._machine(node, _POLL_SECONDS)
            if machine and machine.state == "running":
                (machine,) = self.session.cloud(self.accounts[node.backend]).finish_boot([machine])
                try:
                    return self._hold(node, machine)
                except HostKeyChanged as error:  # waiting would only add to its bill
                    self.refusals[node.uid] = str(error)
                    return True
            if machine and machine.state == "stopped":
                return self.session.clock.now() >= starting_until
            return machine is None or machine.state != "pending"
        return False

    def _machine(self, node: Node, newer_than: float = LISTING_SECONDS) -> Machine | None:
        assert node.ref
        account = self.accounts[node.backend]
        return self.session.find_machine(account, self.args.owner, node.ref, True, newer_than)

    def _hold(self, node: Node, machine: Machine) -> bool:
        """Holds the node, or returns false if it has begun to switch off. Raises if it doesn't answer."""
        route = cloud_route(machine, account_of(node, self.accounts[node.backend]))
        if route is None:
            raise HostError(f"{node.name} has no address.")
        self.routes[node.uid] = route = with_earlier_pin(route, node.route) or route
        return self.session.holds.take(node.uid, route, self.keys, self.args.timeouts.connect)


class Wake(Resource, module="gpufleet", name="Wake"):
    provider_type = WakeProvider
