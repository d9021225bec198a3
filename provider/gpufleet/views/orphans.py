"""Which of the things that carry gpufleet's tags no resource in state accounts for."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass

from gpufleet.model.cloud import Disk, Group, Leftover, Machine, Ref
from gpufleet.planning.nodes.discovery import has_ended

# Other helpers, such as firewall rules, serve all of a region's machines, and a cloud may not say so.
_KINDS_THAT_SHOW_THEIR_USE = ("address", "interface", "os-disk", "scale-set")

Thing = Machine | Disk | Group | Leftover


@dataclass(frozen=True)
class Stock:
    """What one region holds."""

    machines: tuple[Machine, ...] = ()
    disks: tuple[Disk, ...] = ()
    groups: tuple[Group, ...] = ()
    leftovers: tuple[Leftover, ...] = ()


def key_of(ref: Ref) -> tuple[str, str, str]:
    """Some clouds give an id back in another letter case."""
    return ref.backend, ref.region, ref.id.lower()


def kind_of(thing: Thing) -> str:
    if isinstance(thing, Leftover):
        return thing.kind
    return "machine" if isinstance(thing, Machine) else "volume" if isinstance(thing, Disk) else "group"


def orphans_in(
    stock: Stock, owned: Iterable[Ref], owners: Collection[str] | None, nodes: Sequence[Machine] = ()
) -> list[Thing]:
    """In an order in which they can be deleted. With no `owners`, anybody's.

    `nodes` are the machines in state. A new one may not be listed yet, and still needs its helpers.
    """
    return [thing for thing in _unaccounted(stock, owned, nodes) if owners is None or thing.owner in owners]


def _unaccounted(stock: Stock, owned: Iterable[Ref], nodes: Sequence[Machine]) -> Iterator[Thing]:
    known = {key_of(ref) for ref in owned}
    live = [machine for machine in stock.machines if not has_ended(machine)]
    kept = [*nodes, *(machine for machine in live if key_of(machine.ref) in known)]
    known |= {key_of(machine.group) for machine in kept if machine.group}
    things: list[Thing] = [*live, *stock.disks, *stock.groups]
    yield from (thing for thing in things if key_of(thing.ref) not in known)
    present = {(machine.owner, machine.ref.backend, machine.ref.region) for machine in kept}
    for leftover in stock.leftovers:
        spare = leftover.kind in _KINDS_THAT_SHOW_THEIR_USE and not leftover.in_use
        if spare or (leftover.owner, leftover.ref.backend, leftover.ref.region) not in present:
            yield leftover


def freed_since(before: Stock, after: Stock, owners: Collection[str]) -> list[Leftover]:
    """The helpers of machines that were just terminated. No listing says whose they were beforehand."""
    used = {leftover.ref for leftover in before.leftovers if leftover.in_use}
    return [
        leftover
        for leftover in after.leftovers
        if leftover.ref in used
        and leftover.owner in owners
        and leftover.kind in _KINDS_THAT_SHOW_THEIR_USE
        and not leftover.in_use
    ]
