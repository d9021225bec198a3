"""Which volumes stay on their nodes, which are released and mounted, and where new ones are made."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

from gpufleet.model.cloud import Attachment, Disk
from gpufleet.model.desired import Volume
from gpufleet.model.nodes import Node, Probes, report_of
from gpufleet.model.runs import Mount
from gpufleet.text import format_names

Mounts = dict[tuple[str, str], Mount]  # by volume and place


class MountState:
    """Every mount that may exist. An interrupted run can leave one that only the host or the cloud shows."""

    def __init__(
        self,
        remembered: Iterable[Mount],
        disks: Mapping[str, Disk],
        nodes: Sequence[Node],
        departed: Sequence[Node],
        probes: Probes,
        owner: str,
    ) -> None:
        self._disks, self._places = disks, {node.uid for node in nodes}
        self._unreachable = {node.uid for node in nodes if node.reachable is False}
        # A stopped machine writes nothing, but one that doesn't answer may.
        self._silent = self._unreachable - {node.uid for node in nodes if node.stopped}
        self._attached: dict[tuple[str, str], Attachment] = {}
        self._mounted: Mounts = {}
        self._ours: Mounts = {}
        self._held: Mounts = {}
        # Azure gives one id back in varying letter case.
        machines = {node.machine.ref.id.lower(): node for node in (*departed, *nodes) if node.machine}
        for name, disk in disks.items():
            for attachment in disk.attachments:
                if node := machines.get(attachment.machine.id.lower()):
                    self._attached[name, node.uid] = attachment
                    self._held[name, node.uid] = Mount(name, node.name, node.uid)
        for node in machines.values():
            report = report_of(node, probes)
            for seen in (seen for seen in (report.mounts if report else ()) if seen.owner == owner):
                key = seen.volume, node.uid
                self._ours[key] = Mount(seen.volume, node.name, node.uid, seen.read_only)
                if seen.mounted:
                    self._mounted[key] = self._ours[key]
        self._ours |= {(mount.volume, mount.place): mount for mount in remembered}
        self._held |= self._ours

    def staying(self, used: Mounts, volumes: Sequence[Volume]) -> Mounts:
        """Those that running jobs use, as they are mounted, and all on hosts where we can't unmount."""
        names = {volume.name for volume in volumes}
        staying = {key: self._ours.get(key, mount) for key, mount in used.items()}
        staying = {key: m for key, m in self._held.items() if m.place in self._silent} | staying
        return {key: m for key, m in staying.items() if m.volume in names and m.place in self._places}

    def changes(self, staying: Mounts, starting: Mounts) -> tuple[tuple[Mount, ...], tuple[Mount, ...]]:
        """The mounts to have, and those to release before any is made."""
        wanted = starting | staying
        needed = {volume for volume, _ in wanted}
        releases = {
            key: mount
            for key, mount in sorted(self._held.items())
            if key not in staying and mount.place not in self._silent
            # What somebody attached by hand is left alone until a job needs it.
            if (key in self._ours or mount.volume in needed) and not self._serves(key, wanted.get(key))
        }
        mounts = (
            replace(mount, ready=key not in releases and self._is_ready(key, mount))
            for key, mount in sorted(wanted.items())
        )
        return tuple(mounts), tuple(releases.values())

    def notes(self, staying: Mounts, mounts: Sequence[Mount], releases: Sequence[Mount]) -> Iterator[str]:
        for volume in sorted({mount.volume for mount in releases}):
            left = {mount.place: mount.node for mount in releases if mount.volume == volume}
            reached = [m.node for m in mounts if m.volume == volume and not m.ready and m.place not in left]
            if reached:
                yield f"Volume {volume} moves from {format_names(left.values())} to {format_names(reached)}."
        for key, mount in sorted(staying.items()):
            if mount.place in self._silent:
                yield f"Volume {mount.volume} stays on {mount.node} until that answers, stops or is removed."
            elif key in self._mounted and self._was_detached(key):
                yield (
                    f"Volume {mount.volume} was detached from {mount.node} outside gpufleet, under running "
                    "jobs. It can be mounted again once they restart: raise their `revision`."
                )

    def _serves(self, key: tuple[str, str], wanted: Mount | None) -> bool:
        """Some clouds fix the mode when they attach, and none takes back a detach that has begun."""
        if wanted is None or wanted.read_only != self._held[key].read_only:
            return False
        if attachment := self._attached.get(key):
            return attachment.state != "detaching"
        return not (key in self._mounted and self._was_detached(key))

    def _was_detached(self, key: tuple[str, str]) -> bool:
        return key[0] in self._disks and key not in self._attached

    def _is_ready(self, key: tuple[str, str], mount: Mount) -> bool:
        if mount.place in self._unreachable:
            return True
        seen = self._mounted.get(key)
        return seen is not None and seen.read_only == mount.read_only and not self._was_detached(key)
