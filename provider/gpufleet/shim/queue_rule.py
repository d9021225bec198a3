"""Decides which queued tasks start. It does no I/O, so simulations use it too.

- Stacks take turns, one start at a time.
- Within a stack, the first array in its queue that fits goes next. A queue is in order of priority.
- An array that does not fit keeps the free blocks from its stack's arrays of lower priority. If it is its
  stack's turn and nothing of that stack fits, it keeps them from the other stacks too.
- An array keeps nothing if waiting would not help, because its room is held by something that never ends.

On a flexible host, tasks with GPUs and tasks with none hold each other up as little as they can:

- One with none starts only if it leaves the CPUs and memory that the waiting ones with GPUs will need. So
  those keep nothing from it.
- It need not leave them to a lower priority, nor to a stack whose turn comes later if no task like it runs.
  Only in those two cases does it keep room from tasks with GPUs. So neither kind starves.
"""

from __future__ import annotations

from enum import Flag, auto
from typing import Collection, Iterator, NamedTuple, Sequence

from . import flexible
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


class _Kind(Flag):
    """What sort of share an array takes."""

    NONE = 0
    EQUAL = auto()
    GPUS = auto()
    NO_GPUS = auto()
    ANY = EQUAL | GPUS | NO_GPUS


class _Start(NamedTuple):
    layout: Json
    array: Waiting
    share: Json  # a flexible one has only the least CPUs and memory as yet


def next_starts(queues: Sequence[StackQueue], occupants: Sequence[Occupant]) -> Iterator[tuple[object, Json]]:
    """Yields an array's key and a share for each task that starts now, in order.

    `queues` begins with the stack whose last start from its queue is the longest ago.
    """
    starts = list(_Pass(queues, occupants).starts())
    held = [occupant.share for occupant in occupants] + [s.share for s in starts if not s.layout["flexible"]]
    # Fair parts are handed out last, once it is known who else starts.
    unsized = [{**s.array.request, "suitable": s.share["gpus"]} for s in starts if s.layout["flexible"]]
    for layout, array, share in starts:
        if layout["flexible"]:
            sized = pick_share(layout, unsized.pop(0), held, unsized)
            if sized is None:
                return  # two stacks disagree on the host's size, and the next pass goes by what has started
            share = sized
            held.append(share)
        yield array.key, share


class _Pass:
    """The queues and the host, as one task after another is chosen to start."""

    def __init__(self, queues: Sequence[StackQueue], occupants: Sequence[Occupant]) -> None:
        self._turns = [StackQueue(queue.layout, list(queue.arrays)) for queue in queues]
        self._passed: list[StackQueue] = []  # those of which nothing more starts
        self._occupants = list(occupants)

    def starts(self) -> Iterator[_Start]:
        kept, has_started = _Kind.NONE, False
        while self._turns:
            queue = self._turns.pop(0)
            start, keeps = self._first_that_fits(queue, kept)
            if start:
                yield start
                self._occupants.append(Occupant(start.share, start.array.ports, start.array.endless))
                left = [a._replace(entries=a.entries - 1) if a is start.array else a for a in queue.arrays]
                self._turns.append(StackQueue(queue.layout, left))
                has_started = True
            else:
                self._passed.append(queue)
                # A stack that has begun its turn may fill the host, or a large job would leave room for one.
                kept |= _Kind.NONE if has_started else keeps

    def _first_that_fits(self, queue: StackQueue, kept: _Kind) -> tuple[_Start | None, _Kind]:
        """Returns the start that comes next, if any, or else the kinds that other stacks may not start."""
        from_lower = from_others = _Kind.NONE
        priority, tried = None, set()
        for array in queue.arrays:
            if array.priority != priority:
                priority, kept = array.priority, kept | from_lower
            kind, terms = _kind_of(queue.layout, array), (repr(array.request), tuple(array.ports))
            if not array.entries or kind & kept or terms in tried:
                continue
            tried.add(terms)
            share = self._share_for(array, queue)
            if share and not self._is_port_taken(array):
                return _Start(queue.layout, array, share), from_others
            if not share and self._will_have_room(array, queue.layout):
                keeps = ~_Kind.NO_GPUS if kind is _Kind.GPUS else _Kind.ANY
                waits_for_its_like = kind is _Kind.NO_GPUS and self._has_task_without_gpus()
                from_lower |= keeps
                from_others |= ~_Kind.GPUS if waits_for_its_like else keeps
        return None, from_others

    def _share_for(self, array: Waiting, queue: StackQueue) -> Json | None:
        """Returns the least share that the array's next task could have now, ports aside."""
        layout, held = queue.layout, [occupant.share for occupant in self._occupants]
        request = flexible.at_its_least(layout, array.request) if layout["flexible"] else array.request
        others = (each for q in (*self._passed, queue, *self._turns) for each in q.arrays if each.entries)
        choosy = [each.request for each in others if each.request["suitable"] and each is not array]
        share = pick_share(layout, request, held, choosy)
        if share and _kind_of(layout, array) is _Kind.NO_GPUS:
            own = StackQueue(layout, [each for each in queue.arrays if each.priority >= array.priority])
            owed = [*self._passed, own, *(self._turns if self._has_task_without_gpus() else ())]
            waiting = [
                (each.request, each.entries)
                for q in owed
                for each in q.arrays
                if each.entries and _kind_of(q.layout, each) is _Kind.GPUS
                if self._will_have_room(each, q.layout)
            ]
            endless = [occupant.share for occupant in self._occupants if occupant.endless]
            return share if flexible.leaves_room(layout, [*held, share], endless, waiting) else None
        return share

    def _is_port_taken(self, array: Waiting) -> bool:
        return any(port in occupant.ports for occupant in self._occupants for port in array.ports)

    def _will_have_room(self, array: Waiting, layout: Json) -> bool:
        """Returns whether the array fits once all has ended that ever will."""
        endless = [occupant for occupant in self._occupants if occupant.endless]
        if any(port in occupant.ports for occupant in endless for port in array.ports):
            return False
        return pick_share(layout, array.request, [occupant.share for occupant in endless]) is not None

    def _has_task_without_gpus(self) -> bool:
        return any(not (occupant.endless or occupant.share["gpus"]) for occupant in self._occupants)


def _kind_of(layout: Json, array: Waiting) -> _Kind:
    if not layout["flexible"]:
        return _Kind.EQUAL
    return _Kind.GPUS if array.request["blocks"] else _Kind.NO_GPUS
