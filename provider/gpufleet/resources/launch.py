"""Gets a cloud fleet's missing nodes in batch calls, and waits for all their boots together."""

from dataclasses import dataclass, field, replace
from functools import partial

from gpufleet.clock import SYSTEM_CLOCK, wait_until
from gpufleet.clouds.launch.order import launch
from gpufleet.clouds.launch.state import Contact, cloud_region
from gpufleet.clouds.retry import with_retries
from gpufleet.errors import GpufleetError
from gpufleet.model.access import Keyring, Route, stack_key
from gpufleet.model.cloud import Account, Machine, Ref
from gpufleet.model.desired import Timeouts
from gpufleet.model.nodes import Node, ProbeFailed, ProbeOk
from gpufleet.model.orders import LaunchedNode, Order
from gpufleet.parallel import in_parallel
from gpufleet.planning.nodes.discovery import has_ended
from gpufleet.planning.nodes.routes import cloud_route
from gpufleet.resources.support.base import Props, Provider, Resource, log, pack
from gpufleet.resources.support.cleanup import sweep, terminate_nodes
from gpufleet.resources.support.session import Clouds, cloud_of
from gpufleet.resources.vacating import clearing_after


@dataclass(frozen=True)
class LaunchArgs:
    owner: str
    order: Order  # with no batches when nothing is to be bought
    accounts: dict[str, Account] = field(default_factory=dict)
    kept: tuple[Ref, ...] = ()
    booting: tuple[Node, ...] = ()  # kept, but perhaps never waited for
    strays: tuple[Node, ...] = ()  # to end once the order is filled
    vacated: tuple[tuple[str, str], ...] = ()  # their backends and regions that left the configuration
    max_offers: int = 25
    timeouts: Timeouts = Timeouts()


@dataclass(frozen=True)
class LaunchResult:
    bought: tuple[LaunchedNode, ...] = ()
    awaited: tuple[Ref, ...] = ()  # those of them that an interrupted run bought


class LaunchProvider(Provider[LaunchArgs]):
    args_type = LaunchArgs

    def has_work(self, old: Props[LaunchArgs], new: Props[LaunchArgs]) -> bool:
        args = new.args
        return bool(args.order.batches or args.strays or _never_awaited(old, args) or _retags(old.args, args))

    def apply(self, old: Props[LaunchArgs] | None, new: Props[LaunchArgs]) -> str:
        args, keys = new.args, new.keys
        for backend, (tags, dropped) in _retags(old.args, args).items() if old else ():
            refs = [ref for ref in args.kept if ref.backend == backend]
            with_retries(partial(cloud_of(args.accounts[backend]).retag, refs, tags, dropped), SYSTEM_CLOCK)
        bought = _buy(_after(old, args), keys) if args.order.batches else []
        awaited = list(filter(None, in_parallel(partial(_await_boot, args, keys), _never_awaited(old, args))))
        terminate_nodes(args.strays, args.owner, args.accounts, keys, args.timeouts, wait=bool(args.vacated))
        in_parallel(lambda site: _sweep_if_empty(args, *site), args.vacated)
        return pack(LaunchResult((*bought, *awaited), tuple(item.machine.ref for item in awaited)))


def _after(old: Props[LaunchArgs] | None, args: LaunchArgs) -> LaunchArgs:
    """Offers never learns of a machine that vanishes before its next look."""
    delivered = old.need("result", LaunchResult).bought if old else ()
    spent = {*args.order.spent_tokens, *(bought.machine.token for bought in delivered)}
    return replace(args, order=replace(args.order, spent_tokens=tuple(spent)))


def _buy(args: LaunchArgs, keys: Keyring) -> list[LaunchedNode]:
    from gpufleet.hosts.ssh.keys import public_key

    backends = {offer.backend for batch in args.order.batches for offer in batch.offers}
    accounts = {name: account for name, account in args.accounts.items() if name in backends}
    if args.order.shim:
        accounts = {
            name: _with_jump_checked(account, keys, args.timeouts) for name, account in accounts.items()
        }
    with clearing_after(args.owner, args.accounts) as sites:
        bought = launch(
            args.order,
            owner=args.owner,
            public_key=public_key(keys[stack_key(args.owner)]),
            accounts=accounts,
            clouds=Clouds(args.accounts),
            timeouts=args.timeouts,
            max_offers=args.max_offers,
            probe=partial(_probe, keys, args.timeouts),
            clock=SYSTEM_CLOCK,
            progress=log,
            touched=sites,
        )
        sites -= {cloud_region(item.machine.ref) for item in bought}
    return bought


def _sweep_if_empty(args: LaunchArgs, backend: str, region: str) -> None:
    """Other fleets may still be waiting for successors to their nodes there. The last to leave sweeps."""
    account = args.accounts[backend]
    if all(
        map(has_ended, with_retries(lambda: cloud_of(account).machines(region, args.owner), SYSTEM_CLOCK))
    ):
        sweep(account, region, args.owner, args.timeouts)


def _with_jump_checked(account: Account, keys: Keyring, timeouts: Timeouts) -> Account:
    """Behind a jump host that doesn't work, every node would be bought, waited for and given back."""
    if account.jump is None:
        return account
    from gpufleet.hosts.connect import open_transport

    try:
        with open_transport(Route(account.jump), keys, timeouts.connect) as transport:
            return replace(account, jump=transport.route.target)
    except GpufleetError as error:
        raise GpufleetError(f"backends.{account.backend}.proxy_jump: nothing was bought. {error}") from error


def _probe(keys: Keyring, timeouts: Timeouts, machine: Machine, account: Account) -> Contact | ProbeFailed:
    """A refusal counts as not yet: sshd can be up before first-boot set-up has put our key in place."""
    from gpufleet.hosts.probe import probe_host

    route = cloud_route(machine, account)
    answer = probe_host(route, keys, timeouts.connect) if route else ProbeFailed("it has no address")
    return (answer.route, answer.report.facts) if isinstance(answer, ProbeOk) else answer


def _never_awaited(old: Props[LaunchArgs] | None, args: LaunchArgs) -> list[Node]:
    delivered = {bought.machine.ref for bought in old.need("result", LaunchResult).bought} if old else set()
    return [node for node in args.booting if node.machine and node.machine.ref not in delivered]


def _await_boot(args: LaunchArgs, keys: Keyring, node: Node) -> LaunchedNode | None:
    """An interrupted run bought it. If it never answers, it is left to the rules for unreachable nodes."""
    assert node.machine and node.offer
    ref, offer, account = node.machine.ref, node.offer, args.accounts[node.backend]
    cloud = cloud_of(account)
    ready: list[LaunchedNode] = []

    def settled() -> bool:
        listed = [
            m
            for m in with_retries(lambda: cloud.machines(ref.region, args.owner), SYSTEM_CLOCK)
            if m.ref == ref
        ]
        if not listed or listed[0].state != "running":
            return not listed or listed[0].state != "pending"
        (machine,) = with_retries(lambda: cloud.finish_boot(listed), SYSTEM_CLOCK)
        contact = (None, None) if node.bare else _probe(keys, args.timeouts, machine, account)
        if not isinstance(contact, ProbeFailed):
            ready.append(LaunchedNode(machine, offer, *contact))
        return bool(ready)

    log(f"Waiting for {node.name}, which an earlier run bought")
    wait_until(settled, SYSTEM_CLOCK, node.machine.launched_at + args.timeouts.boot - SYSTEM_CLOCK.now())
    return ready[0] if ready else None


def _retags(old: LaunchArgs, new: LaunchArgs) -> dict[str, tuple[dict[str, str], list[str]]]:
    """By backend, where they changed: the tags to set, and the keys to remove."""

    def tags(args: LaunchArgs, backend: str) -> dict[str, str]:
        return {**args.order.tags, **(args.accounts[backend].tags if backend in args.accounts else {})}

    return {
        backend: (tags(new, backend), sorted(tags(old, backend).keys() - tags(new, backend).keys()))
        for backend in {ref.backend for ref in new.kept}
        if tags(old, backend) != tags(new, backend)
    }


class Launch(Resource, module="gpufleet", name="Launch"):
    provider_type = LaunchProvider
