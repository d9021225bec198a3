"""Decides which volumes stay on their nodes, which are released, and which are mounted.

- A mount stays while a standing run uses it, or while its node is unreachable and may still be writing.
- Any other mount of ours is released, unless a starting run can take it over in the same mode.
- A disk that somebody attached by hand is left alone until a job needs its volume.
"""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

from gpufleet.model.cloud import Attachment, Disk
from gpufleet.model.desired import Volume
from gpufleet.model.job_plan import Mount
from gpufleet.model.nodes import Node, Probes, report_of
from gpufleet.text import format_names

Mounts = dict[tuple[str, str], Mount]  # by volume and uid


class MountState:
    """Every mount that may exist. An interrupted `up` can leave one that only its host or the cloud shows."""

    def __init__(
        self,
        remembered: Iterable[Mount],
        disks: Mapping[str, Disk],
        nodes: Sequence[Node],
        departed: Sequence[Node],
        probes: Probes,
        owner: str,
        leaving: Collection[str] = (),
    ) -> None:
        """`leaving` has the uids of those among `departed` that run on until they are released."""
        self._disks = disks
        self._live = {node.uid for node in nodes} | {*leaving}
        self._unreachable = {node.uid for node in nodes if node.reachable is False}
        # A stopped machine writes nothing, but one that doesn't answer may.
        self._may_be_writing = self._unreachable - {node.uid for node in nodes if node.stopped}
        self._attached: dict[tuple[str, str], Attachment] = {}  # as the cloud shows them
        self._mounted: Mounts = {}  # as hosts show them
        self._ours: Mounts = {}  # remembered by the previous plan or by a shim
        self._existing: Mounts = {}  # ours, and those that only the cloud shows
        machines = {node.machine.ref.key: node for node in (*departed, *nodes) if node.machine}
        for name, disk in disks.items():
            for attachment in disk.attachments:
                if node := machines.get(attachment.machine.key):
                    self._attached[name, node.uid] = attachment
                    if node.workload is None:  # or else it stays attached, and only a mount can be undone
                        self._existing[name, node.uid] = Mount(name, node.name, node.uid)
        for node in machines.values():
            report = report_of(node, probes)
            for reported in report.mounts if report else ():
                if reported.owner != owner:
                    continue
                key = reported.volume, node.uid
                self._ours[key] = Mount(reported.volume, node.name, node.uid, reported.read_only)
                if reported.mounted:
                    self._mounted[key] = self._ours[key]
        names = {node.uid: node.name for node in machines.values()}  # a fleet may have been renamed
        self._ours |= {
            (m.volume, m.place): replace(m, node=names.get(m.place, m.node), failed=False) for m in remembered
        }
        self._existing |= self._ours

    def kept(self, used: Mounts, volumes: Sequence[Volume], silent: Collection[str] = ()) -> Mounts:
        """Returns the mounts that stay: those in `used`, as they are mounted, and those we can't unmount.

        `silent` has the uids of leaving nodes that may still be writing.
        """
        names = {volume.name for volume in volumes}
        in_use = {key: self._ours.get(key, mount) for key, mount in used.items()}
        stuck = {
            k: m for k, m in self._existing.items() if m.place in self._may_be_writing or m.place in silent
        }
        return {key: m for key, m in (stuck | in_use).items() if m.volume in names and m.place in self._live}

    def changes(self, kept: Mounts, starting: Mounts) -> tuple[tuple[Mount, ...], tuple[Mount, ...]]:
        """Returns the mounts to have, and those to release before any is made."""
        wanted = starting | kept
        needed = {volume for volume, _ in wanted}
        releases = {
            key: mount
            for key, mount in sorted(self._existing.items())
            if key not in kept and mount.place not in self._may_be_writing
            # What somebody attached by hand is left alone until a job needs it.
            if (key in self._ours or mount.volume in needed) and not self._can_take_over(key, wanted.get(key))
        }
        mounts = (
            replace(mount, ready=key not in releases and self._is_ready(key, mount))
            for key, mount in sorted(wanted.items())
        )
        return tuple(mounts), tuple(releases.values())

    def notes(self, kept: Mounts, mounts: Sequence[Mount], releases: Sequence[Mount]) -> Iterator[str]:
        """Yields notes on volumes that move, that can't move, or that were detached under their jobs."""
        for volume in sorted({mount.volume for mount in releases}):
            old = {mount.place: mount.node for mount in releases if mount.volume == volume}
            new = [m.node for m in mounts if m.volume == volume and not m.ready and m.place not in old]
            if new:
                to = format_names(f"the new {name}" if name in old.values() else name for name in new)
                yield f"Volume {volume} moves from {format_names(old.values())} to {to}."
        for key, mount in sorted(kept.items()):
            if mount.place in self._may_be_writing:
                yield f"Volume {mount.volume} stays on {mount.node} until that answers, stops or is removed."
            elif key in self._mounted and self._was_detached(key):
                yield (
                    f"Volume {mount.volume} was detached from {mount.node} outside gpufleet, under running "
                    "jobs. It can be mounted again once they restart: raise their `revision`."
                )

    def _can_take_over(self, key: tuple[str, str], wanted: Mount | None) -> bool:
        """Returns whether an existing mount can serve as the wanted one, with no new attachment.

        Some clouds fix the mode when they attach, and none takes back a detach that has begun.
        """
        if wanted is None or wanted.read_only != self._existing[key].read_only:
            return False
        if attachment := self._attached.get(key):
            return attachment.state != "detaching"
        return not (key in self._mounted and self._was_detached(key))

    def _was_detached(self, key: tuple[str, str]) -> bool:
        """Returns whether the volume's disk was found, and is not attached to this node."""
        return key[0] in self._disks and key not in self._attached

    def _is_ready(self, key: tuple[str, str], mount: Mount) -> bool:
        """Returns whether there is nothing to attach or mount. On an unreachable node nothing can be done."""
        if mount.place in self._unreachable:
            return True
        reported = self._mounted.get(key)
        return reported is not None and reported.read_only == mount.read_only and not self._was_detached(key)
