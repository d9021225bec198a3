"""Decides which queued tasks start. It does no I/O, so simulations use it too.

- Stacks take turns, one start at a time.
- Within a stack, the first array in its queue that fits goes next. A queue is in order of priority.
- An array that does not fit keeps the free blocks from its stack's arrays of lower priority. If it is its
  stack's turn and nothing of that stack fits, it keeps them from the other stacks too.
- An array keeps nothing if waiting would not help, because its room is held by something that never ends.
"""

from __future__ import annotations

from typing import Collection, Iterator, NamedTuple, Sequence

from .rules import Json
from .shares import pick_share


class Occupant(NamedTuple):
    """An active task of any stack, or the GPUs that another user's shim holds."""

    share: Json
    ports: Collection[int] = ()  # the host's
    endless: bool = False  # it has `restart: always`, or is another user's


class Waiting(NamedTuple):
    """An array of like tasks that are ready to start."""

    key: object  # the caller's own
    entries: int  # how many have not started
    request: Json
    priority: int = 0
    ports: Collection[int] = ()  # the fixed ones that each takes of the host
    endless: bool = False


class StackQueue(NamedTuple):
    layout: Json
    arrays: Sequence[Waiting]


def next_starts(queues: Sequence[StackQueue], occupants: Sequence[Occupant]) -> Iterator[tuple[object, Json]]:
    """Yields an array's key and a share for each task that starts now, in order.

    `queues` begins with the stack whose last start from its queue is the longest ago.
    """
    occupants = list(occupants)
    turns = [StackQueue(queue.layout, list(queue.arrays)) for queue in queues]
    has_started = False
    while turns:
        queue = turns.pop(0)
        found, keeps_blocks = _first_that_fits(queue, occupants)
        if found:
            array, share = found
            yield array.key, share
            occupants.append(Occupant(share, array.ports, array.endless))
            left = [
                each._replace(entries=each.entries - 1) if each is array else each for each in queue.arrays
            ]
            turns.append(StackQueue(queue.layout, left))
            has_started = True
        # A stack that has begun its turn may fill the host, or a large job would leave room for only one.
        elif keeps_blocks and not has_started:
            return


def _first_that_fits(
    queue: StackQueue, occupants: list[Occupant]
) -> tuple[tuple[Waiting, Json] | None, bool]:
    """Returns the array that goes next with its share, if any, and whether one before it keeps blocks."""
    endless = [occupant for occupant in occupants if occupant.endless]
    kept_for: int | None = None
    tried = set()
    for array in queue.arrays:
        if kept_for is not None and array.priority < kept_for:
            break
        kind = repr(array.request), tuple(array.ports)
        if not array.entries or kind in tried:
            continue
        tried.add(kind)
        share = _room_for(array, queue.layout, occupants)
        if share:
            return (array, share), kept_for is not None
        if (
            kept_for is None
            and _room_for(array, queue.layout, endless)
            and _lacks_blocks(array, queue, occupants)
        ):
            kept_for = array.priority
    return None, kept_for is not None


def _room_for(array: Waiting, layout: Json, occupants: Sequence[Occupant]) -> Json | None:
    if any(port in occupant.ports for occupant in occupants for port in array.ports):
        return None
    return pick_share(layout, array.request, [occupant.share for occupant in occupants])


def _lacks_blocks(array: Waiting, queue: StackQueue, occupants: Sequence[Occupant]) -> bool:
    """Returns whether the array waits for blocks, and not only for a port."""
    return not array.ports or not _room_for(array._replace(ports=()), queue.layout, occupants)
