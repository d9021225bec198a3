"""Keeps a component as it is in an operation that does not check its resources.

`up --target` and `up --exclude` may leave it out, and `destroy --run-program` and `refresh --run-program`
always do. Nothing can be planned then, but whatever is targeted and not registered would be deleted. So each
resource of the roster is registered as a stand-in, and the operation fails if the engine checks one.
"""

import asyncio
from collections import ChainMap
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import pulumi

from gpufleet.resources.stand_in import stand_in
from pulumi_gpufleet.wiring.registration import child_of, twin_of
from pulumi_gpufleet.wiring.roster import RootComponent, SavedRoster


@dataclass(frozen=True)
class LeftOut:
    """A component that this operation leaves out."""

    root: RootComponent
    roster: SavedRoster
    sources: tuple[pulumi.Resource, ...]  # the resources that the configuration came from

    async def register(self, others: Sequence[RootComponent] = ()) -> dict[str, Any]:
        """Registers the stand-ins, and returns the last update's outputs. They may depend on `others`."""
        own = self.root.roster.registered
        known = ChainMap(own, *(other.roster.registered for other in others))
        # A user's resource depends on all of the component's children, and can't on one that does not exist.
        twins: dict[pulumi.Resource, pulumi.Resource] = {}
        for key, entry in self.roster.entries.items():
            if key in own:
                continue
            kind, _, name = key.partition("::")
            parent = known[entry.parent] if entry.parent else self.root
            if entry.is_former and not (entry.parent and self.roster.entries[entry.parent].is_former):
                parent = twins[parent] = twins.get(parent) or await twin_of(parent)
            if entry.is_component:  # it registers no outputs, and so keeps those that it has
                known[key] = pulumi.ComponentResource(f"gpufleet:index:{kind}", name, opts=child_of(parent))
            else:
                # Some operations store these dependencies, and a destroy goes by them.
                opts = child_of(parent, *map(known.get, entry.after), *self.sources)
                known[key] = stand_in(kind, name, opts)
        await asyncio.gather(*(resource.urn.future() for resource in own.values()))
        return self.roster.outputs
