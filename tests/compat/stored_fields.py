"""Describes every stored field by where it is stored, since the names of record classes are free."""

import dataclasses
import types
import typing
from functools import cache

from gpufleet.model.access import Keyring, Route
from gpufleet.model.billing import MachineRecord
from gpufleet.model.capacity import CapacityPlan
from gpufleet.model.cloud import Disk
from gpufleet.model.job_plan import JobPlan, SavedPlan
from gpufleet.model.node_settings import NodeSettings
from gpufleet.model.nodes import ProbeFailed
from gpufleet.model.tasks import HostReport, Task, TaskReport, VolumeMount
from gpufleet.model.waking import MayBeOff
from gpufleet.resources.claim import ClaimProvider, StackIdentity
from gpufleet.resources.instance import InstanceProvider
from gpufleet.resources.job import JobProvider
from gpufleet.resources.launch import LaunchProvider, LaunchResult
from gpufleet.resources.offers import OffersProvider, OffersResult
from gpufleet.resources.placement_group import PlacementGroupProvider
from gpufleet.resources.release import ReleaseProvider, ReleaseResult
from gpufleet.resources.schedule import ScheduleProvider, ScheduleResult
from gpufleet.resources.shim import ShimProvider
from gpufleet.resources.support import format_1
from gpufleet.resources.tasks import Payload, TasksProvider, TasksResult
from gpufleet.resources.volume import VolumeProvider
from gpufleet.resources.volume_attachment import Mounted, VolumeAttachmentProvider
from gpufleet.resources.wake import WakePlan, WakeProvider, WakeResult
from pulumi_gpufleet.wiring.roster import SavedRoster

# Resources' props, components' outputs, what the shim's calls take and give, and the CLI's files.
ROOTS = {
    "Claim.args": ClaimProvider.args_type,
    "Claim.payload": StackIdentity,
    "Wake.args": WakeProvider.args_type,
    "Wake.keys": Keyring,
    "Wake.decision": WakePlan,
    "Wake.result": WakeResult,
    "Offers.args": OffersProvider.args_type,
    "Offers.keys": Keyring,
    "Offers.decision": CapacityPlan,
    "Offers.result": OffersResult,
    "Launch.args": LaunchProvider.args_type,
    "Launch.keys": Keyring,
    "Launch.result": LaunchResult,
    "PlacementGroup.args": PlacementGroupProvider.args_type,
    "Instance.args": InstanceProvider.args_type,
    "Shim.args": ShimProvider.args_type,
    "Shim.keys": Keyring,
    "Shim.result": ProbeFailed,
    "Schedule.args": ScheduleProvider.args_type,
    "Schedule.keys": Keyring,
    "Schedule.decision": JobPlan,
    "Schedule.result": ScheduleResult,
    "Volume.args": VolumeProvider.args_type,
    "Volume.result": Disk,
    "VolumeAttachment.args": VolumeAttachmentProvider.args_type,
    "VolumeAttachment.keys": Keyring,
    "VolumeAttachment.result": Mounted,
    "Tasks.args": TasksProvider.args_type,
    "Tasks.keys": Keyring,
    "Tasks.payload": Payload,
    "Tasks.result": TasksResult,
    "Release.args": ReleaseProvider.args_type,
    "Release.keys": Keyring,
    "Release.result": ReleaseResult,
    "component.identity": StackIdentity,
    "component.plan": SavedPlan,
    "component.roster": SavedRoster,
    "component.may_be_off": MayBeOff,
    "archive.machine": MachineRecord,
    "shim.configure.settings": NodeSettings,
    "Job.args": JobProvider.args_type,
    "Job.keys": Keyring,
    "Job.payload": Task,
    "Job.result": TaskReport,
    "shim.observe.result": HostReport,
    "shim.start.task": Task,
    "shim.start.result": TaskReport,
    "shim.mount.mount": VolumeMount,
    "cli.ssh.pin": Route,
}

# What later formats no longer store, and read from format 1 with other records.
MIGRATED = {"Offers.decision": format_1.Decision, "Schedule.decision": format_1.Decision}
# What they don't read at all, since each operation works it out anew.
DROPPED = (
    "Launch.args.vacated",
    "Offers.decision.runs.reason",
    "Schedule.args.agenda.finished",
    "Schedule.decision.busy_blocks",
    "Schedule.decision.runs.reason",
)

_DROPPED_PREFIXES = tuple(f"{path}." for path in DROPPED)
_hints = cache(typing.get_type_hints)


def stored_fields(roots=ROOTS):
    """Returns the type, allowed values and default of each field that these roots reach, by its path."""
    return {path: entry for root, kind in roots.items() for path, entry in _entries(root, kind, {})}


def readable_fields(released):
    """Returns the fields that today's code stores or migrates, and those of `released` that it drops."""
    dropped = {path: entry for path, entry in released.items() if f"{path}.".startswith(_DROPPED_PREFIXES)}
    return dropped | stored_fields(MIGRATED) | stored_fields()


def _entries(path, kind, default, outer=()):
    allows, records = [], []
    entry = {"type": _type_text(kind, allows, records), **default}
    yield path, ({**entry, "allows": allows} if allows else entry)
    assert len(records) <= 1, f"{path} holds several kinds of record, which one path cannot tell apart"
    for record in set(records) - set(outer):  # one that holds its own kind is listed once
        for field in dataclasses.fields(record):
            default = _default(field)
            facts = {"required": True} if default is dataclasses.MISSING else {"default": _plain(default)}
            yield from _entries(f"{path}.{field.name}", _hints(record)[field.name], facts, (*outer, record))


def _type_text(kind, allows, records):
    origin, args = typing.get_origin(kind), typing.get_args(kind)
    if dataclasses.is_dataclass(kind):
        records.append(kind)
        return "record"
    if origin is typing.Literal:
        allows += args
        return "literal"
    parts = ["..." if arg is ... else _type_text(arg, allows, records) for arg in args]
    if origin in (typing.Union, types.UnionType):
        return " | ".join(sorted(parts, key=lambda part: (part == "None", part)))
    if origin:
        return f"{origin.__name__}[{', '.join(parts)}]"
    assert kind.__module__ in ("builtins", "pathlib", "pathlib._local"), f"say how {kind} is stored"
    return "None" if kind is types.NoneType else kind.__name__


def _default(field):
    return field.default if field.default_factory is dataclasses.MISSING else field.default_factory()


def _plain(value):
    """Returns a default as it would be stored: a record without its own defaults."""
    if dataclasses.is_dataclass(value):
        given = [
            field.name for field in dataclasses.fields(value) if getattr(value, field.name) != _default(field)
        ]
        return {name: _plain(getattr(value, name)) for name in given}
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, frozenset):
        return sorted(map(_plain, value))
    return [_plain(item) for item in value] if isinstance(value, tuple | list) else value
