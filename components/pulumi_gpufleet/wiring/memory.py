"""Keeps what a component must know at the start of an operation, and only learns later in the one before.

A custom resource is read and written in a single step. A component's outputs can be read first and written
last, but only once. The job plan must be saved more often, so it has several slots. The newest counts.
One more slot has the number of the last update that began, which tells whether the saved roster is complete.
That slot, an earlier one and the component each have digests, which differ after an edit that was cut short.
"""

import asyncio
from collections.abc import Mapping, Sequence
from typing import Any

import pulumi
from pulumi.runtime import rpc, settings
from pulumi.runtime.proto import RegisterResourceOutputsRequest

from gpufleet.model.access import Route
from gpufleet.model.capacity import CapacityPlan
from gpufleet.model.job_plan import JobPlan, SavedPlan
from gpufleet.model.repos import ChosenCommit
from gpufleet.model.waking import MayBeOff
from gpufleet.planning.nodes.routes import is_pinned
from gpufleet.resources.claim import StackIdentity
from gpufleet.resources.support.base import (
    SAVED_FLEETS,
    SAVED_IDENTITY,
    SAVED_MAY_BE_OFF,
    SAVED_PLAN,
    SAVED_ROSTER,
    SAVED_ROUTES,
    SAVED_UPDATE,
    pack,
    unpack,
)
from pulumi_gpufleet.wiring.digests import Digests, ProgramDigests
from pulumi_gpufleet.wiring.registration import twin_of
from pulumi_gpufleet.wiring.roster import RootComponent, SavedRoster

SLOT_TYPE, UPDATE_TYPE, BEGUN_TYPE = "gpufleet:index:Runs", "gpufleet:index:Update", "gpufleet:index:Program"
SAVED_DIGESTS = "__digests"
# The slots in which the job plan is saved: before any launch, and before any task is sent or node released.
OBSERVED, SCHEDULED = "observed", "scheduled"


class Memory:
    """One component's saved identity, job plan and roster. The component itself is the slot written last."""

    def __init__(self, root: RootComponent, name: str) -> None:
        self._root, self._name = root, name
        self._slots: dict[str, pulumi.Resource] = {}
        self._unwritten: set[str] = set()
        self._newest: SavedPlan | None = None
        self._roster, self._update = SavedRoster(), 0
        self.identity: StackIdentity | None = None
        self.digests: Digests | None = None
        self.fleets = CapacityPlan()  # the part of the capacity plan that must outlive `--replace`
        self.may_be_off = MayBeOff()
        self.was_interrupted = False  # the update before this one never saved its roster
        self.commits: dict[str, ChosenCommit] = {}  # to save with the job plan
        self.pinned_routes: dict[str, Route] = {}  # of its cloud nodes, by uid

    @property
    def plan(self) -> JobPlan | None:
        """Returns the job plan as it was last saved, or None if none ever was."""
        return self._newest.plan if self._newest else None

    @property
    def routes(self) -> dict[str, Route]:
        """Returns the routes of the cloud nodes that it remembers, by uid."""
        return self.pinned_routes | self._routes_in(self.plan)

    def _routes_in(self, plan: JobPlan | None) -> dict[str, Route]:
        nodes = (*self.may_be_off.nodes, *(plan.nodes if plan else ()))
        return {
            node.uid: node.route for node in nodes if node.machine and node.route and is_pinned(node.route)
        }

    async def begin_operation(self, program: ProgramDigests) -> None:
        """Saves which program has begun. It may change the user's own resources and never get to ours."""
        opts = pulumi.ResourceOptions(parent=self._root)
        slot = pulumi.ComponentResource(BEGUN_TYPE, self._name, opts=opts)
        await _write_outputs(slot, {SAVED_DIGESTS: pulumi.Output.secret(pack(Digests(program)))})

    async def open(self) -> None:
        """Reads what the last complete operation saved."""
        keys = SAVED_IDENTITY, SAVED_PLAN, SAVED_FLEETS, SAVED_ROSTER, SAVED_DIGESTS, SAVED_MAY_BE_OFF
        stored = await _read_outputs(self._root, *keys, SAVED_ROUTES)
        identity, text, fleets, roster, digests, may_be_off, routes = stored
        self.pinned_routes = unpack(routes, dict[str, Route]) if routes else {}
        self.digests = unpack(digests, Digests) if digests else None
        self.may_be_off = unpack(may_be_off, MayBeOff) if may_be_off else MayBeOff()
        self.fleets = unpack(fleets, CapacityPlan) if fleets else CapacityPlan()
        self._roster = unpack(roster, SavedRoster) if roster else SavedRoster()
        self.identity = unpack(identity, StackIdentity) if identity else None
        self._newest = unpack(text, SavedPlan) if text else None

    async def saved_plan(self) -> SavedPlan:
        """Returns what was saved last, by an operation that was cut short too."""
        await self.open_slots([OBSERVED, SCHEDULED])
        return self._newest or SavedPlan()

    async def begin_update(self, digests: Digests) -> None:
        """Saves that an update has begun, which may make resources that the saved roster lacks."""
        slot, last = await self._open_update_slot()
        self.was_interrupted = last > self._roster.update
        self._update = max(last, self._roster.update) + 1
        self.digests = digests
        saved = {SAVED_UPDATE: str(self._update), SAVED_DIGESTS: pulumi.Output.secret(pack(digests))}
        await _write_outputs(slot, saved)

    async def complete_roster(self) -> SavedRoster | None:
        """Returns the saved roster, or None if the last update that began did not save one."""
        _, last = await self._open_update_slot()
        return self._roster if last and last == self._roster.update else None

    async def open_slots(self, names: Sequence[str]) -> None:
        """Registers the slots of this operation, and reads what an incomplete one may have left in any."""
        await asyncio.gather(*map(self._open_slot, names))
        others = set(self._newest.slots if self._newest else ()) - set(names)
        await asyncio.gather(*map(self._open_slot, sorted(others)))

    async def save(self, slot: str, owner: str, plan: JobPlan) -> None:
        """Writes the plan to a slot, and returns once it is in the state."""
        self._unwritten.remove(slot)
        await _write_outputs(
            self._slots[slot], {SAVED_PLAN: self._next(owner, plan, tuple(sorted(self._unwritten)))}
        )

    async def close(self, identity: StackIdentity, plan: JobPlan | None, outputs: dict[str, Any]) -> None:
        """Writes the last slot, and completes those that this operation had no use for."""
        elsewhere = self._routes_in(plan)
        routes = {uid: route for uid, route in self.pinned_routes.items() if uid not in elsewhere}
        saved = {
            SAVED_ROUTES: pack(routes, dict[str, Route]) if routes else None,
            SAVED_ROSTER: pack(await self._root.roster.complete(self._roster, self._update, outputs)),
            SAVED_IDENTITY: pulumi.Output.secret(pack(identity)),
            SAVED_DIGESTS: pulumi.Output.secret(pack(self.digests)),
            SAVED_PLAN: self._next(identity.owner, plan, ()) if plan else None,
            SAVED_FLEETS: None if self.fleets == CapacityPlan() else pack(self.fleets),
            SAVED_MAY_BE_OFF: pack(self.may_be_off) if self.may_be_off.nodes else None,
        }
        await _write_outputs(self._root, saved)
        await asyncio.gather(*(_write_outputs(self._slots[slot], {}) for slot in self._unwritten))

    def _next(self, owner: str, plan: JobPlan, slots: tuple[str, ...]) -> str:
        newest = self._newest or SavedPlan()
        self._newest = SavedPlan(owner, newest.version + 1, plan, slots, self.commits)
        return pack(self._newest)

    async def _open_update_slot(self) -> tuple[pulumi.Resource, int]:
        slot = pulumi.ComponentResource(
            UPDATE_TYPE, self._name, opts=pulumi.ResourceOptions(parent=self._root)
        )
        (number,) = await _read_outputs(slot, SAVED_UPDATE)
        return slot, int(number or 0)

    async def _open_slot(self, name: str) -> None:
        if name in self._slots:
            return
        opts = pulumi.ResourceOptions(parent=self._root)
        self._slots[name] = slot = pulumi.ComponentResource(SLOT_TYPE, f"{self._name}-{name}", opts=opts)
        (text,) = await _read_outputs(slot, SAVED_PLAN)
        self._unwritten.add(name)
        if text and (saved := unpack(text, SavedPlan)).version > (self._newest or SavedPlan()).version:
            self._newest = saved


async def _read_outputs(component: pulumi.Resource, *keys: str) -> list[str | None]:
    """Returns outputs that a component got in an earlier operation, which it keeps until it gets others."""
    stored = await twin_of(component, *keys)
    return [await getattr(stored, key).future() for key in keys]


async def _write_outputs(component: pulumi.Resource, outputs: Mapping[str, Any]) -> None:
    """Does what `register_outputs` does, and waits for the engine to have stored them."""
    request = RegisterResourceOutputsRequest(
        urn=await component.urn.future() or "", outputs=await rpc.serialize_properties(outputs, {})
    )
    if monitor := settings.get_monitor():
        await asyncio.get_running_loop().run_in_executor(None, monitor.RegisterResourceOutputs, request)
