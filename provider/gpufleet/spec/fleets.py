"""The models of `fleets`: cloud nodes, SSH hosts, or this machine."""

from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal, NamedTuple

from pydantic import AfterValidator, create_model

from gpufleet.model.backends import CLOUDS, canonical, capabilities
from gpufleet.model.desired import OnDrift
from gpufleet.spec import parsers
from gpufleet.spec.backends import IdByRegion, identity_form
from gpufleet.spec.base import Section, key
from gpufleet.spec.company_rules import StartupScript
from gpufleet.spec.diagnostics import Diagnostic, DiagnosticsError, warning
from gpufleet.spec.parsers import MAX_NODES, Blocks, Flag, choice, form, integer_form, limit_form
from gpufleet.spec.provisioning import ProvisioningSpec
from gpufleet.spec.ssh import SshConfig
from gpufleet.spec.tags import Tags
from gpufleet.spec.unknown import UNKNOWN, holds_unknown, is_unknown
from gpufleet.spec.variables import Env

_IDLE = 3 * 86400
_COUNT_KEYS = ("min", "target", "max")
IDENTITY_FIELDS: dict[str, Any] = {
    rule.key: (
        identity_form(rule),
        key(f"The identity of its nodes on {cloud.title}.", written="the backend's"),
    )
    for cloud in map(capabilities, CLOUDS)
    if (rule := cloud.identity)
}
CLOUD_KEYS = (
    "resources", "backends", "regions", "availability_zones", "instance_types", "reservation", "spot_policy",
    "max_price", "idle_duration", "retry", "tags", "shim", "max_offers", "on_drift", "image",
    "startup_script", *IDENTITY_FIELDS,
)  # fmt: skip


class NodeCount(NamedTuple):
    """The value of a fleet's `nodes`."""

    min: int = 0
    target: int = 0
    max: int | None = None
    target_given: bool = False


def _count(value: Any) -> int:
    return parsers.integer(value, 0, MAX_NODES)


def _nodes(value: Any) -> NodeCount:
    if not isinstance(value, Mapping):
        low, high = parsers.range_of(
            value, _count, f"a count up to {MAX_NODES} or a range. Write 2, 0..4 or 1.."
        )
        return NodeCount(low or 0, low or 0, high)
    parsers.check_keys(value, *_COUNT_KEYS)
    low, target, high = (parsers.number_at(value, name, _count) for name in _COUNT_KEYS)
    low, given = low or 0, target is not None
    target = low if target is None else target
    if target < low or (high is not None and high < target):
        counts = f"min {low}, target {target} and max {'unlimited' if high is None else high}"
        raise DiagnosticsError([Diagnostic("", f"has {counts}. Make min <= target <= max.")])
    return NodeCount(low, target, high, given)


_NODES_SCHEMA = {**parsers.RANGE_SCHEMA, "properties": dict.fromkeys(_COUNT_KEYS, parsers.NUMERIC)}


def _without_aliases(images: dict[str, str]) -> dict[str, str]:
    for place in sorted(images):
        if (cloud := canonical(place)) != place and cloud in images:
            raise DiagnosticsError(
                [Diagnostic(place, f"is another name of {cloud}, which is here too. Keep one.")]
            )
    return {canonical(place): image for place, image in images.items()}


if TYPE_CHECKING:

    class _IdentityKeys(Section): ...
else:
    _IdentityKeys = create_model("_IdentityKeys", __base__=Section, **IDENTITY_FIELDS)


class FleetSpec(_IdentityKeys, ProvisioningSpec):
    """One entry of `fleets`."""

    ignored: ClassVar[dict[str, str]] = {"backend_options": "It is only for Vast.ai."}

    type: Annotated[str, choice("fleet")] | None = key("`fleet`. Needed only in a file of its own.")
    nodes: Annotated[NodeCount, form(_nodes, _NODES_SCHEMA)] = key(
        "Makes a cloud fleet: `2`, `0..4`, `1..` or `{min, target, max}`. `target` defaults to `min`, and "
        "acts only at creation and when edited.",
        NodeCount(),
    )
    ssh_config: SshConfig | None = key("Makes a fleet of SSH hosts.")
    local: Flag = key("Makes a fleet of this machine, with no SSH.", False)
    placement: Annotated[Literal["any", "cluster"], choice("any", "cluster")] = key(
        "`cluster` keeps the nodes on one fast network. Multi-node jobs need it.", "any"
    )
    blocks: Blocks = key(
        "How many equal parts each host is split into, or `auto`. With `flexible`, each job takes just the "
        "GPUs, CPUs and memory that it asks for.",
        1,
    )
    env: Env | None = key("Variables for every job on an SSH or local fleet. A job's own beat them.")
    idle_duration: Annotated[int | None, limit_form(_IDLE, never="-1")] = key(
        "A node above `min` that is idle this long switches itself off, and is released. `off` keeps it.",
        _IDLE,
        "3d",
    )
    tags: Tags | None = key("Tags for the nodes.")
    shim: Flag = key("`false` gives bare machines: no SSH connection is made and no job is placed.", True)
    max_offers: Annotated[int, integer_form(1, 1000)] = key("How many offers a launch tries at most.", 25)
    on_drift: Annotated[OnDrift, choice("keep", "replace-idle", "replace")] = key(
        "What becomes of a node that was launched with other settings than today's: `keep`, "
        "`replace-idle` once it has no job, or `replace` at once.",
        "keep",
    )
    image: Annotated[IdByRegion, AfterValidator(_without_aliases)] | None = key(
        "The machine image of its nodes, or a map of region or backend to image.", written="the backend's"
    )
    startup_script: StartupScript | None = key(
        'The [script](startup.md) that its nodes run at every boot. `""` is none.', written="the backend's"
    )

    @classmethod
    def normalize(cls, given: dict[str, Any]) -> dict[str, Any]:
        """Returns the map with a placeholder for an `ssh_config` or `local` that is not known yet.

        The fleet thus keeps its kind.
        """
        if is_unknown(given.get("ssh_config")):
            return {**given, "ssh_config": {"hosts": [UNKNOWN]}}
        if is_unknown(given.get("local")):
            return {**given, "local": given.get("nodes") is None and given.get("ssh_config") is None}
        return given

    @property
    def in_cloud(self) -> bool:
        return not self.local and self.ssh_config is None

    def diagnostics(self, written: Mapping[str, Any]) -> Iterator[Diagnostic]:
        yield from super().diagnostics(written)
        kinds = [name for name in ("nodes", "ssh_config") if name in written]
        if self.local or (not kinds and parsers.as_flag(written.get("local", False)) is None):
            kinds.append("local")
        if not kinds:
            yield Diagnostic("", "needs one of nodes (a cloud fleet), ssh_config or local: true. Add one.")
        elif len(kinds) > 1:
            yield Diagnostic("", f"has {' and '.join(kinds)}. A fleet is of one kind: keep one.")
        elif kinds == ["nodes"]:
            if "env" in written:
                yield Diagnostic("env", "is only for SSH and local fleets. Move it to the jobs.")
            if self.resources and self.resources.shm_size is not None:
                yield warning("resources.shm_size", "is ignored on a fleet. Set it on the jobs.")
        else:
            for name in CLOUD_KEYS:
                if name in written:
                    yield Diagnostic(
                        name, f"is only for cloud fleets, and this one has {kinds[0]}. Remove it."
                    )
        if self.ssh_config:
            if not self.ssh_config.hosts:
                yield Diagnostic("ssh_config.hosts", "is an empty list. Add a host, or remove the fleet.")
            diagnostics = self.ssh_config.host_diagnostics(all_known=not holds_unknown(written["ssh_config"]))
            yield from (diagnostic.under("ssh_config") for diagnostic in diagnostics)
