"""Buys a cloud fleet's missing nodes in batch calls, and waits for their boots and start-ups together."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial

from gpufleet.clouds.disks import await_free
from gpufleet.clouds.launch.host_keys import WrongKey
from gpufleet.clouds.launch.order import launch
from gpufleet.clouds.launch.state import cloud_region
from gpufleet.errors import GpufleetError
from gpufleet.model.access import Keyring, Route, stack_key
from gpufleet.model.cloud import Account, Container, Ref
from gpufleet.model.desired import ArchiveSettings, Timeouts
from gpufleet.model.nodes import Node, holder
from gpufleet.model.orders import LaunchedNode, Order
from gpufleet.model.workloads import sells_containers
from gpufleet.planning.nodes.billing import launch_record
from gpufleet.planning.nodes.booting import script_faults, startup_of
from gpufleet.planning.nodes.routes import is_pinned, with_earlier_pin
from gpufleet.resources.support.archiving import record_machines
from gpufleet.resources.support.base import Props, Provider, Resource, log, noting, result_or_faults
from gpufleet.resources.support.cleanup import keeps_aux_resources, terminate_nodes, tracking_launch
from gpufleet.resources.support.first_contact import await_contacts, probe_machine
from gpufleet.resources.support.session import Session

_SHIM_IN_IMAGE = (
    "its startup script has not run, since it came with another machine's shim. Replace it, with an `image` "
    "that was built on a node with `shim: false`."
)


@dataclass(frozen=True)
class LaunchArgs:
    owner: str
    order: Order  # with no batches when nothing is to be bought
    accounts: dict[str, Account] = field(default_factory=dict)
    kept: tuple[Ref, ...] = ()
    booting: tuple[Node, ...] = ()  # kept, but still booting or starting up, or with no host key pinned
    strays: tuple[Node, ...] = ()  # leaving nodes to terminate; those that await successors go last
    release_first: tuple[Node, ...] = ()  # those whose reservation slots or volumes an order needs
    renamed: bool = False  # so a new Launch may keep machines that another one tagged
    max_offers: int = 25
    timeouts: Timeouts = Timeouts()
    archive: ArchiveSettings | None = None
    # By volume, the sizes that the order's disks must grow to once `release_first` has given them up.
    sizes_gb: dict[str, int] = field(default_factory=dict)


@dataclass(frozen=True)
class LaunchResult:
    bought: tuple[LaunchedNode, ...] = ()
    awaited: tuple[Ref, ...] = ()  # those of them that an interrupted `up` bought
    ended: tuple[str, ...] = ()  # the uids of the nodes that it terminated
    unready: dict[str, str] = field(default_factory=dict)  # by uid, why nodes must be sent nothing for now


class LaunchProvider(Provider[LaunchArgs]):
    args_type = LaunchArgs

    def has_work(self, old: Props[LaunchArgs], new: Props[LaunchArgs]) -> bool:
        args = new.args
        return bool(
            args.order.batches or args.strays or _with_launch_pins(old, args) or _retags(old.args, args)
        )

    def apply(self, old: Props[LaunchArgs] | None, new: Props[LaunchArgs]) -> str:
        session, args, keys = self.session, new.args, new.keys
        for backend, (tags, dropped) in _retags(old.args if old else None, args).items():
            refs = [ref for ref in args.kept if ref.backend == backend]
            session.cloud(args.accounts[backend]).retag(refs, tags, dropped)
        faults: list[str] = []

        def terminate(nodes: Sequence[Node]) -> list[str]:
            # A node that may run a job or hold a volume must be gone before those go elsewhere.
            wait = bool(args.release_first) or not all(node.bare for node in nodes)
            return terminate_nodes(session, nodes, args.owner, args.accounts, args.timeouts, faults, wait)

        ended = terminate([*args.release_first, *(n for n in args.strays if not n.awaits_successor)])
        bought: list[LaunchedNode] = []
        with noting(faults):
            bought = (
                _buy(session, _with_containers(new, _with_spent_tokens(old, args)), keys, faults)
                if args.order.batches
                else []
            )
            ended += terminate([n for n in args.strays if n.awaits_successor and n.uid not in ended])
        # Now, since a machine may end and vanish from its cloud's listing before the next operation.
        records = [launch_record(item, args.order.tags, args.accounts) for item in bought]
        record_machines(session, args.archive, args.owner, records)
        awaited, wrong = _resume(session, args, keys, _with_launch_pins(old, args), faults)
        ended += terminate([node for node in args.booting if node.uid in wrong and not node.has_tasks])
        nodes, unready = _start_up(session, args, keys, [*bought, *awaited], faults)
        waited_for = tuple(item.machine.ref for item in awaited)
        return result_or_faults(LaunchResult(tuple(nodes), waited_for, tuple(ended), wrong | unready), faults)


def _with_spent_tokens(old: Props[LaunchArgs] | None, args: LaunchArgs) -> LaunchArgs:
    """Adds the last launch's tokens, since Offers never sees a machine that vanishes before the next `up`."""
    launched = old.need("result", LaunchResult).bought if old else ()
    spent = {*args.order.spent_tokens, *(bought.machine.token for bought in launched)}
    return replace(args, order=replace(args.order, spent_tokens=tuple(spent)))


def _with_containers(props: Props[LaunchArgs], args: LaunchArgs) -> LaunchArgs:
    """Adds the containers, which come as a secret."""
    containers = props.get("payload", dict[str, Container]) or {}
    return replace(args, order=replace(args.order, containers=containers))


def _buy(session: Session, args: LaunchArgs, keys: Keyring, faults: list[str]) -> list[LaunchedNode]:
    from gpufleet.hosts.ssh.keys import public_key

    backends = {offer.backend for batch in args.order.batches for offer in batch.offers}
    accounts = {name: account for name, account in args.accounts.items() if name in backends}
    if args.order.shim:
        accounts = {
            name: _with_jump_checked(session, account, keys, args.timeouts)
            for name, account in accounts.items()
        }
    for name, disk in args.order.disks.items():
        cloud = session.cloud(args.accounts[disk.backend])
        if not sells_containers(disk.backend):
            await_free(cloud, disk, args.timeouts)
        if name in args.sizes_gb:
            cloud.grow_disk(disk, args.sizes_gb[name])
    with tracking_launch(session, args.owner, args.accounts) as regions:
        bought = launch(
            args.order,
            owner=args.owner,
            public_key=public_key(keys[stack_key(args.owner)]),
            accounts=accounts,
            clouds=session.clouds(args.accounts),
            timeouts=args.timeouts,
            max_offers=args.max_offers,
            probe=partial(probe_machine, session, keys, args.timeouts),
            clock=session.clock,
            log=log,
            touched=regions,
            faults=faults,
        )
        regions -= {cloud_region(i.machine.ref) for i in bought if keeps_aux_resources(i.offer.backend)}
    return bought


def _with_jump_checked(session: Session, account: Account, keys: Keyring, timeouts: Timeouts) -> Account:
    """Returns the account with its jump host's key pinned. Raises if we can't log in there.

    Behind a jump host that doesn't work, every node would be bought, waited for and rolled back.
    """
    if account.jump is None:
        return account
    try:
        with session.open_transport(Route(account.jump), keys, timeouts.connect) as transport:
            return replace(account, jump=transport.route.target)
    except GpufleetError as error:
        raise GpufleetError(f"backends.{account.backend}.proxy_jump: nothing was bought. {error}") from error


def _with_launch_pins(old: Props[LaunchArgs] | None, args: LaunchArgs) -> list[Node]:
    """Returns the nodes to wait for, with the host keys that the last launch pinned.

    It leaves out those that the launch has finished with, unless they are starting up again.
    """
    launched = {item.machine.ref: item for item in old.need("result", LaunchResult).bought} if old else {}
    nodes = []
    for node in args.booting:
        if not (node.ref and (item := launched.get(node.ref))):
            nodes.append(node)
        elif node.is_starting_up:
            nodes.append(replace(node, route=with_earlier_pin(node.route, item.route)))
    return nodes


def _resume(
    session: Session, args: LaunchArgs, keys: Keyring, nodes: Sequence[Node], faults: list[str]
) -> tuple[list[LaunchedNode], dict[str, str]]:
    """Returns those of the kept nodes that answer with the right host key, and why others have it wrong."""
    unknown = [node for node in nodes if not (node.reachable and is_pinned(node.route))]
    contacts = await_contacts(session, unknown, args.accounts, keys, args.timeouts, faults)
    answering, wrong = [], {}
    for node in nodes:
        assert node.machine and node.offer
        known = None if node in unknown else LaunchedNode(node.machine, node.offer, node.route, node.facts)
        if isinstance(contact := contacts.get(node.uid, known), WrongKey):
            wrong[node.uid] = f"it {contact.reason}"
            faults.append(f"{node.name} {contact.reason}.")
        elif contact:
            answering.append(contact)
    return answering, wrong


def _start_up(
    session: Session, args: LaunchArgs, keys: Keyring, items: Sequence[LaunchedNode], faults: list[str]
) -> tuple[list[LaunchedNode], dict[str, str]]:
    """Installs the nodes' shims, and waits for their start-ups.

    Returns the nodes with their facts after that, and why some have not started up, by uid.
    """
    if not any(item.route for item in items):
        return list(items), {}
    from gpufleet.resources.support.startups import StartingNode, await_startups

    kept, starting = {node.ref: node for node in args.booting}, {}
    for machine, route in ((item.machine, item.route) for item in items if item.route):
        account, earlier = args.accounts[machine.ref.backend], kept.get(machine.ref)
        node = earlier or Node(machine.name, machine.fleet, machine=machine)
        startup = startup_of(account.script(args.order.startup_script), args.timeouts, earlier)
        name, is_first = holder(args.owner, node.holder_name), not is_pinned(node.route)
        starting[node.uid] = StartingNode(node.name, machine, account, route, name, startup, is_first)
    await_startups(session, list(starting.values()), keys, args.timeouts)
    for new in (each for each in starting.values() if each.machine.ref not in kept and each.report):
        if new.startup and new.startup.digest not in ("", new.progress and new.progress.digest):
            new.error = _SHIM_IN_IMAGE
    faults += script_faults({node.name: node.progress for node in starting.values()})
    faults += [
        f"{node.name}: {node.error}" for node in starting.values() if node.error and not node.is_silent
    ]
    after = {n.machine.ref: (n.route, n.report.facts) for n in starting.values() if n.report}
    items = [LaunchedNode(i.machine, i.offer, *after.get(i.machine.ref, (i.route, i.facts))) for i in items]
    return items, {uid: node.error for uid, node in starting.items() if node.error}


def _retags(old: LaunchArgs | None, new: LaunchArgs) -> dict[str, tuple[dict[str, str], list[str]]]:
    """Returns the tags to set and the keys to remove, for each backend whose tags changed."""

    def tags(args: LaunchArgs, backend: str) -> dict[str, str]:
        return {**args.order.tags, **(args.accounts[backend].tags if backend in args.accounts else {})}

    if old is None:
        return {ref.backend: (tags(new, ref.backend), []) for ref in new.kept if new.renamed}
    return {
        backend: (tags(new, backend), sorted(tags(old, backend).keys() - tags(new, backend).keys()))
        for backend in {ref.backend for ref in new.kept}
        if tags(old, backend) != tags(new, backend)
    }


class Launch(Resource, module="gpufleet", name="Launch"):
    provider_type = LaunchProvider
