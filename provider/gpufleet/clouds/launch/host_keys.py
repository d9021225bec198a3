"""Checks the host keys that new machines show against those that their clouds have."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from gpufleet.clock import Clock
from gpufleet.clouds.errors import CloudError
from gpufleet.clouds.retry import RetryingCloud
from gpufleet.model.access import Route
from gpufleet.model.backends import capabilities
from gpufleet.model.cloud import Machine, Ref
from gpufleet.model.hardware import HostFacts
from gpufleet.model.nodes import ProbeFailed
from gpufleet.text import format_all_names

Contact = tuple[Route, HostFacts]

KEY_SECONDS = 60  # for a cloud to learn a key, or for cloud-init to replace one
_ASK_SECONDS = 10


@dataclass(frozen=True)
class WrongKey:
    """A machine that keeps showing another key than its cloud has."""

    reason: str  # it follows the machine's name


@dataclass
class _Inquiry:
    since: float
    asked_at: float | None = None
    keys: Sequence[str] = ()
    unverified: str = ""  # why the cloud's word is no longer waited for


@dataclass
class HostKeyChecks:
    """The checks of the `count` machines that are waited for together. Threads may check one each."""

    clouds: Mapping[str, RetryingCloud]
    clock: Clock
    count: int
    _inquiries: dict[Ref, _Inquiry] = field(default_factory=dict)

    def check(
        self, machine: Machine, contact: Contact, probe: Callable[[str], Contact | ProbeFailed]
    ) -> Contact | WrongKey | None:
        """Returns the contact to keep, or None if the machine is to be probed and checked again.

        `probe` makes a contact in which the machine must show the given key.
        """
        now, target = self.clock.now(), contact[0].target
        assert target
        inquiry = self._inquiries.setdefault(machine.ref, _Inquiry(now))
        is_late = now - inquiry.since >= KEY_SECONDS
        if is_late or inquiry.asked_at is None or now - inquiry.asked_at >= _ASK_SECONDS:
            self._ask(machine, inquiry)
        if target.pinned_key in inquiry.keys:
            return _as_verified(contact)
        if not inquiry.keys:
            if is_late and not inquiry.unverified:
                inquiry.unverified = f"{machine.ref.backend} did not tell it within {KEY_SECONDS} s"
            return contact if inquiry.unverified else None
        # The cloud may list other types of key than the one that we were shown.
        kind = (target.pinned_key or "").partition(" ")[0]
        expected = min(inquiry.keys, key=lambda key: key.partition(" ")[0] != kind)
        if not isinstance(pinned := probe(expected), ProbeFailed):
            return _as_verified(pinned)
        if not (is_late and pinned.locked_out):
            return None
        from_cloud = f"{machine.ref.backend} has {expected} for it"
        return WrongKey(
            f"showed the host key {target.pinned_key} at {target.hostname}, but {from_cloud}. Someone may be "
            "intercepting the connection, or its image may replace its keys late, so nothing was sent to it"
        )

    def _ask(self, machine: Machine, inquiry: _Inquiry) -> None:
        inquiry.asked_at = self.clock.now()
        backend = machine.ref.backend
        if self.count > (most := capabilities(backend).host_keys):
            limit = f"is asked only in launches of up to {most} nodes" if most else "never tells it"
            inquiry.unverified = f"{backend} {limit}"
            return
        try:
            inquiry.keys = self.clouds[backend].host_keys(machine) or inquiry.keys
        except CloudError as error:
            inquiry.unverified = "" if inquiry.keys else str(error).partition("\n")[0].rstrip(".")

    def note(self, machines: Iterable[Machine]) -> str:
        """Returns one line about those of the machines whose keys could not be verified, or ""."""
        inquiries = {m.name: self._inquiries[m.ref] for m in machines if m.ref in self._inquiries}
        reasons = {name: each.unverified for name, each in inquiries.items() if each.unverified}
        if not reasons:
            return ""
        can_tell = any(capabilities(ref.backend).host_keys for ref in self._inquiries)
        return (
            f"Not verified, and pinned at first contact: the host key of {format_all_names(reasons)} "
            f"({next(iter(reasons.values()))}).{' `gpufleet doctor` asks the cloud again.' * can_tell}"
        )


def _as_verified(contact: Contact) -> Contact:
    route, facts = contact
    return replace(route, target=route.target and replace(route.target, verified=True)), facts
