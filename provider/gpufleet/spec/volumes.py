"""The model of `volumes`: network disks."""

from collections.abc import Iterator, Mapping
from typing import Annotated, Any, ClassVar

from gpufleet.model.backends import CLOUDS, capabilities
from gpufleet.spec.backends import CloudName
from gpufleet.spec.base import Section, key
from gpufleet.spec.cloud_abilities import Ask, refusals
from gpufleet.spec.diagnostics import Diagnostic, format_value, warning
from gpufleet.spec.parsers import Flag, Id, Name, Size, Word, integer_form, limit_form
from gpufleet.spec.tags import Tags

_CREATION_KEYS = ("size", "iops", "encrypted", "tags")


class VolumeSpec(Section):
    """One entry of `volumes`."""

    unsupported: ClassVar[dict[str, str]] = dict.fromkeys(
        ("claim_name", "storage_class_name", "access_modes", "read_only"),
        "It is for kubernetes volumes. Remove it.",
    )

    name: Name | None = key("Needed only in a file of its own. In a stack, the key is the name.")
    backend: CloudName = key("The cloud that holds it.", ...)
    region: Id = key("Its region.", ...)
    availability_zone: Word | None = key("Its zone.", written="that of the node that first uses it")
    size: Size | None = key("The size of a new volume, cut to whole GB. It can grow, but not shrink.")
    volume_id: Id | None = key("An existing disk, with a filesystem. It is never formatted or deleted.")
    type: Word | None = key(
        "The cloud's disk type, such as `gp3`. In a file of its own, `volume`.", written="general-purpose SSD"
    )
    iops: Annotated[int, integer_form(1)] | None = key("Provisioned IOPS, for the types that take them.")
    multi_attach: Flag = key("Lets several nodes attach it, on the types that can.", False)
    encrypted: Flag = key("Encrypts a new volume.", True)
    retain: Flag | None = key(
        "`true` keeps the disk when the volume is dropped or destroyed; `false` deletes it. While it is "
        "unset, dropping the volume is refused and `destroy` deletes it."
    )
    force_detach: Flag = key("Forces a detach that is stuck. Unwritten data can be lost.", False)
    tags: Tags | None = key("Tags for the disk.")
    auto_cleanup_duration: Annotated[int | None, limit_form(None, never="-1")] = key(
        "Only `off`: a volume is never deleted for being unused.", written="off"
    )

    @classmethod
    def normalize(cls, given: dict[str, Any]) -> dict[str, Any]:
        return {**given, "type": None} if given.get("type") == "volume" else given

    def diagnostics(self, written: Mapping[str, Any]) -> Iterator[Diagnostic]:
        if self.backend in CLOUDS:
            yield from self._cloud_diagnostics(written)
        if "size" not in written and "volume_id" not in written:
            yield Diagnostic(
                "size", "is required for a new volume. Add it, or give the volume_id of an existing one."
            )
        if self.size is not None and self.size < 1024:
            yield Diagnostic(
                "size", f"{format_value(written['size'])} is less than 1GB. Write a larger size."
            )
        if self.auto_cleanup_duration:
            value = format_value(written["auto_cleanup_duration"])
            advice = (
                "Nothing deletes an unused volume: remove the key, and drop the volume when done with it."
            )
            yield Diagnostic("auto_cleanup_duration", f"{value} is not supported by gpufleet. {advice}")
        if "volume_id" in written:
            for name in _CREATION_KEYS:
                if name in written:
                    yield warning(name, "is ignored. A disk given by volume_id is never changed.")
            if self.retain is False:
                yield warning("retain", "is ignored. A disk given by volume_id is never deleted.")

    def _cloud_diagnostics(self, written: Mapping[str, Any]) -> Iterator[Diagnostic]:
        """Yields an error for each thing that the volume's cloud can't do."""
        cloud = capabilities(self.backend)
        rule, is_new = cloud.volume_rule, "volume_id" not in written
        if not cloud.volumes:
            ask = Ask(
                "backend", self.backend, "volumes", lambda can: can.volumes, "Mount a node's own folder"
            )
            yield from refusals([ask], [self.backend])
            return
        asks = [
            Ask("availability_zone", self.availability_zone, "zones", lambda can: can.zones),
            Ask("type", self.type, "types of volume", lambda can: can.volume_rule.types != ()),
            Ask("iops", self.iops, "provisioned IOPS", lambda can: can.volume_rule.iops),
            Ask(
                "multi_attach",
                self.multi_attach or None,
                "volumes for several nodes",
                lambda can: can.volume_rule.multi_attach,
            ),
            Ask(
                "encrypted",
                ("encrypted" in self.model_fields_set and self.encrypted) or None,
                "setting for encryption",
                lambda can: can.volume_rule.encryption,
            ),
            Ask(
                "force_detach",
                self.force_detach or None,
                "way to detach a volume",
                lambda can: can.volumes == "attached",
            ),
            Ask("tags", self.tags, "tags on volumes", lambda can: can.volume_rule.tags),
        ]
        yield from refusals([ask for ask in asks if is_new or ask.key not in _CREATION_KEYS], [self.backend])
        if self.type and rule.types and self.type.lower() not in map(str.lower, rule.types):
            text = f"is not a type of volume on {self.backend}. Use one of: {', '.join(rule.types)}."
            yield Diagnostic("type", f"{format_value(self.type)} {text}")
        gb = (self.size or 0) // 1024
        if is_new and gb and not rule.min_gb <= gb <= (rule.max_gb or gb):
            sizes = f"{rule.min_gb}GB to {rule.max_gb}GB" if rule.max_gb else f"{rule.min_gb}GB or more"
            text = f"is not a size of volume on {self.backend}. Write {sizes}."
            yield Diagnostic("size", f"{format_value(written['size'])} {text}")
