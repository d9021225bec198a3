"""Reads what is deployed from a stack's exported state."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from gpufleet.errors import GpufleetError
from gpufleet.model.capacity import CapacityPlan
from gpufleet.model.cloud import Disk, Ref
from gpufleet.model.nodes import Node
from gpufleet.model.orders import LaunchedNode
from gpufleet.model.runs import JobPlan
from gpufleet.planning.capacity.provisioning import nodes_after_launch
from gpufleet.planning.nodes.discovery import sort_nodes
from gpufleet.resources.instance import InstanceArgs
from gpufleet.resources.launch import LaunchArgs, LaunchResult
from gpufleet.resources.offers import OffersArgs
from gpufleet.resources.placement_group import PlacementGroupArgs
from gpufleet.resources.schedule import ScheduleArgs
from gpufleet.resources.support.base import Props
from gpufleet.resources.volume import VolumeArgs
from gpufleet.resources.volume_attachment import Mounted, VolumeAttachmentArgs
from gpufleet.views.status import Deployed, DeployedFleets, DeployedJobs
from pulumi_gpufleet.cli.support.pulumi_cli import Engine

A = TypeVar("A")

_OUR_TYPES = "pulumi-python:dynamic/gpufleet:"


@dataclass(frozen=True)
class _Stored(Generic[A]):
    name: str
    inputs: Props[A]  # with the latest decision, also where it changed nothing
    outputs: Props[A]


class State:
    def __init__(self, export: Mapping[str, Any]) -> None:
        self._resources = export.get("resources") or []
        self.interrupted = bool(export.get("pending_operations"))
        self.root_urn = next((r["urn"] for r in self._resources if r["type"] == "pulumi:pulumi:Stack"), None)
        self._launches = list(self._all("Launch", LaunchArgs))
        self._volumes = list(self._all("Volume", VolumeArgs))
        self._instances = {
            ref for stored in self._all("Instance", InstanceArgs) if (ref := stored.inputs.args.machine)
        }
        estates = [self._estate(offers) for offers in self._all("Offers", OffersArgs)]
        boards = [self._board(schedule) for schedule in self._all("Schedule", ScheduleArgs)]
        self.deployed = Deployed(estates, boards, frozenset(self._owned(estates)))

    def _all(self, kind: str, args: type[A]) -> Iterator[_Stored[A]]:
        for resource in self._resources:
            if resource["type"] == _OUR_TYPES + kind:
                inputs, outputs = (_revealed(resource.get(side) or {}) for side in ("inputs", "outputs"))
                name = resource["urn"].rpartition("::")[2]
                yield _Stored(name, Props(inputs, args), Props({**inputs, **outputs}, args))

    def _estate(self, offers: _Stored[OffersArgs]) -> DeployedFleets:
        args, decision = offers.inputs.args, offers.inputs.need("decision", CapacityPlan)
        leaving = {node.ref for node in decision.leaving}
        bought = [item for item in self._bought(args.owner) if item.machine.ref not in leaving]
        nodes: list[Node] = [node for node in decision.nodes if not node.machine]
        for fleet in args.wants.cloud_fleets:
            kept, planned = (
                [node for node in listed if node.fleet == fleet.name]
                for listed in (decision.nodes, decision.planned)
            )
            nodes += nodes_after_launch(
                fleet, kept, planned, [i for i in bought if i.machine.fleet == fleet.name]
            )
        # An `up` that failed has not released these yet, and they still bill.
        names = {node.name for node in nodes}
        nodes += [
            node
            for node in decision.leaving
            if node.ref in self._instances and node.status == "terminating" and node.name not in names
        ]
        return DeployedFleets(
            offers.name,
            args.owner,
            args.wants,
            decision,
            tuple(sort_nodes(nodes)),
            offers.inputs.keys,
            args.catalog,
        )

    def _bought(self, owner: str) -> Iterator[LaunchedNode]:
        for launch in self._launches:
            if launch.inputs.args.owner == owner:
                yield from (launch.outputs.get("result", LaunchResult) or LaunchResult()).bought

    def _board(self, schedule: _Stored[ScheduleArgs]) -> DeployedJobs:
        agenda = schedule.inputs.args.agenda
        disks = {
            volume.inputs.args.volume.name: disk
            for volume in self._volumes
            if volume.inputs.args.owner == agenda.owner and (disk := volume.outputs.get("result", Disk))
        }
        devices = {
            (stored.inputs.args.volume, stored.inputs.args.address.place): mounted.attachment.name
            for stored in self._all("VolumeAttachment", VolumeAttachmentArgs)
            if (mounted := stored.outputs.get("result", Mounted))
        }
        job_plan = schedule.inputs.need("decision", JobPlan)
        return DeployedJobs(schedule.name, agenda, job_plan, {**disks, **agenda.disks}, devices)

    def _owned(self, estates: list[DeployedFleets]) -> Iterator[Ref]:
        yield from self._instances
        for estate in estates:
            yield from (node.ref for node in (*estate.nodes, *estate.capacity_plan.nodes) if node.ref)
            yield from (item.machine.ref for item in self._bought(estate.owner))
            yield from (disk.ref for disk in estate.capacity_plan.disks.values())
        for group in self._all("PlacementGroup", PlacementGroupArgs):
            yield from filter(None, [group.inputs.args.group])
        yield from (disk.ref for volume in self._volumes if (disk := volume.outputs.get("result", Disk)))


def _revealed(props: Mapping[str, Any]) -> dict[str, Any]:
    return {
        key: json.loads(value["plaintext"]) if isinstance(value, dict) and "plaintext" in value else value
        for key, value in props.items()
    }


def read_deployed(engine: Engine) -> Deployed:
    deployed = State(engine.export()).deployed
    if not deployed.fleet_components:
        raise GpufleetError(
            "The stack has no gpufleet resources. Run `pulumi up`, or name another with --stack."
        )
    return deployed
