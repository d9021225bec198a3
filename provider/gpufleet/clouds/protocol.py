"""The calls that a cloud's adapter provides: the six of `Adapter`, and any of the optional protocols.

Adapters are thread-safe, and raise only the errors of `errors`. They don't retry: `retry` wraps them, and
every call but a launch with no token is safe to repeat. Each waits for the cloud's own long-running
operation, within a bound past which it raises OutcomeUnknown.
"""

from collections.abc import Mapping, Sequence
from typing import Protocol

from gpufleet.model.checks import Check
from gpufleet.model.cloud import (
    Attachment,
    AuxResource,
    Disk,
    DiskRequest,
    Group,
    LaunchRequest,
    Limit,
    Machine,
    Ref,
)
from gpufleet.model.offers import Offer, Reservation


class Adapter(Protocol):
    """The core, which every cloud has."""

    def regions(self) -> list[str]:
        """Returns the regions that the account can use."""

    def availability(self, region: str, offers: Sequence[Offer]) -> list[Offer]:
        """Returns the same offers, with `zones`, `unavailable`, `in_stock` and the like filled in.

        It takes a few calls however many offers there are. `zones` is empty where no zone sells the type,
        or has a subnet of ours. A quota that can't be read is unknown, not zero.
        """

    def launch(self, request: LaunchRequest) -> list[Machine]:
        """Buys machines in as few calls as the cloud allows, without waiting for them to boot.

        Returns at least one, and all for a cluster. On NoCapacity nothing of the request is left that costs
        money. With `Capabilities.tokens`, the same token again returns the same machines. Without, the
        request has one slot, and the adapter sends one create that carries its `marks`. It raises
        OutcomeUnknown only if that create may have reached the cloud.
        """

    def machines(self, region: str, owner: str | None) -> list[Machine]:
        """Returns that owner's machines, or anyone's. New ones can be missing, and ended ones linger."""

    def terminate(self, refs: Sequence[Ref]) -> None:
        """Starts terminating the machines that are not gone. Root disks go with them; volumes never do."""

    def check_login(self) -> Check:
        """Returns whether the credentials work, and whose they are. It changes nothing, and never raises."""


class Identity(Protocol):
    """For a cloud that tells whose the credentials are."""

    def identity(self) -> str:
        """Returns the id of the account, project or subscription in use, or "" if it can't be learnt."""


class Quotas(Protocol):
    """For a cloud that tells how much more an account may launch."""

    def limits(self, offer: Offer, zone: str, cluster: bool) -> list[Limit]:
        """Returns the quotas and subnets that a launch would draw on, leaving out what the cloud won't tell.

        What any machine in the account uses is not free.
        """


class SpotPrices(Protocol):
    """For a cloud whose spot prices move faster than the catalog."""

    def spot_prices(self, region: str, instance_types: Sequence[str]) -> dict[str, dict[str, float]]:
        """Returns today's spot prices by type and then by zone, leaving out what the cloud won't tell."""


class Reservations(Protocol):
    """For a cloud that reserves capacity."""

    def reservations(self, ids: Sequence[str], regions: Sequence[str]) -> list[Reservation]:
        """Returns those that exist, in any state. Unknown ids and other clouds' ids give nothing."""


class PlacementGroups(Protocol):
    """For a cloud that has clusters."""

    def create_group(self, owner: str, fleet: str, offer: Offer, zone: str) -> Group:
        """Makes the placement group for these arguments, or returns the one that exists."""

    def groups(self, region: str, owner: str | None) -> list[Group]: ...

    def delete_group(self, ref: Ref) -> None:
        """Deletes the group unless it is gone. Raises InUse while it has members."""


class AuxResources(Protocol):
    """For a cloud on which a launch makes more than machines, such as keys or addresses."""

    def aux_resources(self, region: str, owner: str | None) -> list[AuxResource]:
        """Returns the auxiliary resources, in an order in which they can be deleted."""

    def delete_aux_resource(self, aux_resource: AuxResource) -> None:
        """Deletes the resource unless it is gone. Raises InUse while a machine has it."""


class Boots(Protocol):
    """For a cloud that has a part in a machine's boot."""

    def finish_boot(self, machines: Sequence[Machine]) -> list[Machine]:
        """Gives running machines what a launch could not, such as an address. Mostly it makes no call."""

    def host_keys(self, machine: Machine) -> list[str]:
        """Returns a booted machine's public SSH host keys as "TYPE BASE64", or none until the cloud has them.

        Raises AccessDenied where the credentials may not read them.
        """


class Health(Protocol):
    """For a cloud that watches its machines' health."""

    def impaired(self, refs: Sequence[Ref]) -> list[Ref]:
        """Returns those that the cloud's own checks call broken."""


class Retagging(Protocol):
    """For a cloud whose tags can change after a launch."""

    def retag(self, refs: Sequence[Ref], tags: Mapping[str, str], remove: Sequence[str]) -> None:
        """Changes the tags of machines, and of the parts that got those at launch, leaving others alone."""

    def retag_shared(self, region: str, owner: str, tags: Mapping[str, str], remove: Sequence[str]) -> None:
        """Does the same for what gets only the backend's tags: groups and most auxiliary resources."""


class Firewalls(Protocol):
    """For a cloud on which a launch makes a firewall."""

    def apply_ssh_cidrs(self, region: str, owner: str) -> None:
        """Makes the firewalls that the owner's launches made admit SSH from the account's `ssh_cidrs` alone.

        With no `ssh_cidrs`, they are again as a launch would make them.
        """


class Power(Protocol):
    """For a cloud that can stop a machine, and start it again."""

    def stop(self, refs: Sequence[Ref]) -> None:
        """Starts stopping the machines that are billed, so that only their disks are.

        Local SSDs lose their data. Raises for a kind that can't stop, such as spot on AWS or a TPU, after it
        has stopped the others.
        """

    def start(self, ref: Ref) -> None:
        """Starts the machine unless it runs, without waiting for its boot. It may get a new public address.

        Raises InUse while it is still stopping. Afterwards it is no longer listed as `switched_off`.
        """

    def missing_to_start(self, ref: Ref) -> list[str]:
        """Returns the actions that the credentials need for `start` and are not known to have."""


class Storage(Protocol):
    """For a cloud that has volumes."""

    def create_disk(self, request: DiskRequest) -> Disk:
        """Makes a disk and waits until it can be attached, or returns the owner's disk of that name."""

    def disks(self, region: str, owner: str | None) -> list[Disk]:
        """Returns the disks that gpufleet made. Root disks are not among them."""

    def find_disk(self, region: str, disk_id: str) -> Disk | None:
        """Returns any disk, by the id that a user would write or that its Ref has."""

    def grow_disk(self, ref: Ref, size_gb: int) -> None:
        """Grows the disk, and returns once a guest can see at least this size."""

    def retag_disk(self, ref: Ref, tags: Mapping[str, str], remove: Sequence[str]) -> None: ...

    def delete_disk(self, ref: Ref) -> None:
        """Deletes the disk unless it is gone. Raises InUse while it is attached."""


class Attaching(Protocol):
    """For a cloud that attaches volumes to running machines. Any other takes them in a launch."""

    def attach(self, disk: Ref, machine: Ref, read_only: bool) -> Attachment:
        """Starts attaching under a free device name, or returns the attachment that exists.

        Raises InUse while the machine isn't ready, or a single-attach disk is elsewhere. Callers poll
        `find_disk` for the end.
        """

    def detach(self, disk: Ref, machine: Ref, force: bool) -> None:
        """Starts detaching; succeeds where either is gone or they are apart. Callers poll `find_disk`."""


class RegionChecks(Protocol):
    """For a cloud on which `gpufleet doctor` has more to ask than the login."""

    def check_region(
        self, region: str, launches: Sequence[LaunchRequest], disks: Sequence[DiskRequest]
    ) -> list[Check]:
        """Checks all that it takes to make, keep and remove these, but for quotas.

        That is each permission, the images, the network and its route, the identities and the key. It changes
        nothing, and returns what goes wrong as a Check.
        """


class Cloud(
    Adapter, Identity, Quotas, SpotPrices, Reservations, PlacementGroups, AuxResources, Boots, Health,
    Retagging, Firewalls, Power, Storage, Attaching, RegionChecks, Protocol,
):  # fmt: skip
    """An adapter as its callers see it. `defaults` answers for the optional protocols that it lacks."""
