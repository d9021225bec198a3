"""Lists the resources that a component has registered, for the operations that leave it out."""

import asyncio
import json
from dataclasses import dataclass, field, replace
from typing import Any

import pulumi

from gpufleet.resources.support.base import Resource


@dataclass(frozen=True)
class Entry:
    """One resource's place in the graph. It names others by their keys, like `Shim::gpufleet-pool-0`."""

    parent: str | None = None  # None for the component itself
    after: tuple[str, ...] = ()
    is_component: bool = False
    is_former: bool = False  # the last update did not register it, so it has probably been deleted


@dataclass(frozen=True)
class SavedRoster:
    """What a component had when an update last ran to its end."""

    update: int = 0  # that update's number
    entries: dict[str, Entry] = field(default_factory=dict)  # by key, each after those that it names
    outputs_json: str = "{}"

    @property
    def outputs(self) -> dict[str, Any]:
        return dict(json.loads(self.outputs_json))


class Roster:
    """Notes each of our resources that is registered under one component."""

    def __init__(self) -> None:
        self._entries: dict[str, Entry] = {}
        self._keys: dict[pulumi.Resource, str] = {}
        self._root: pulumi.Resource | None = None

    def note(self, args: pulumi.ResourceTransformationArgs) -> None:
        """Adds a resource. As a transformation, this sees the component and then all its descendants."""
        resource, parent = args.resource, args.opts.parent
        self._root = self._root or resource
        is_component = type(resource) is pulumi.ComponentResource and args.type_.startswith("gpufleet:")
        is_ours = is_component or args.type_.startswith("pulumi-python:dynamic/gpufleet:")
        if is_ours and (parent is self._root or parent in self._keys):
            needs = args.opts.depends_on if isinstance(args.opts.depends_on, list) else []
            ours = (each for each in needs if isinstance(each, Resource))
            after = tuple(_key(each.pulumi_resource_type, each.pulumi_resource_name) for each in ours)
            self._keys[resource] = key = _key(args.type_, args.name)
            self._entries[key] = Entry(self._keys.get(parent) if parent else None, after, is_component)

    @property
    def registered(self) -> dict[str, pulumi.Resource]:
        """Returns the resources so far, by their keys."""
        return {key: resource for resource, key in self._keys.items()}

    async def complete(self, previous: SavedRoster, update: int, outputs: dict[str, Any]) -> SavedRoster:
        """Returns the roster to save. Raises if the engine left out any of its resources.

        Former entries stay, since the program never learns whether their deletes were run.
        """
        await asyncio.gather(*(each.require_checked() for each in self._keys if isinstance(each, Resource)))
        unregistered = (key for key in previous.entries if key not in self._entries)
        former = {key: replace(previous.entries[key], is_former=True) for key in unregistered}
        return SavedRoster(update, self._entries | former, json.dumps(outputs))


class RootComponent(pulumi.ComponentResource):
    """A public component, which keeps a roster of what is registered under it."""

    def __init__(self, kind: str, name: str, opts: pulumi.ResourceOptions | None) -> None:
        self.roster = Roster()
        noting = pulumi.ResourceOptions(transformations=[self.roster.note])
        super().__init__(f"gpufleet:index:{kind}", name, opts=pulumi.ResourceOptions.merge(opts, noting))


def _key(type_: str, name: str) -> str:
    return f"{type_.rpartition(':')[2]}::{name}"
