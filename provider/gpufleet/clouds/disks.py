"""Attaches, detaches and deletes disks, each to its end or to an error within a bound."""

from gpufleet.clock import wait_until
from gpufleet.clouds.errors import CloudError, InUse
from gpufleet.clouds.protocol import Storage
from gpufleet.clouds.retry import RetryingCloud
from gpufleet.model.cloud import Attachment, Ref
from gpufleet.model.desired import Timeouts
from gpufleet.model.workloads import takes_volumes_at_launch


def attach(cloud: RetryingCloud, disk: Ref, machine: Ref, read_only: bool, timeouts: Timeouts) -> Attachment:
    """Attaches the disk, waiting for the machine to be ready and then for the attachment.

    Where it came with the launch, this only waits.
    """
    if takes_volumes_at_launch(disk.backend):
        return _attached_at_launch(cloud, disk, machine, timeouts)
    attachment: Attachment | None = None
    deadline = cloud.clock.now() + timeouts.boot

    def attached() -> bool:
        nonlocal attachment
        if attachment is not None:
            attachment = find_attachment(cloud, disk, machine)
        # Asking again is harmless, and restarts an attachment that failed or was on its way out.
        if attachment is None:
            seconds = deadline - cloud.clock.now()
            attachment = cloud.retrying(InUse, seconds=seconds).attach(disk, machine, read_only)
            if attachment.state == "attaching":
                attachment = find_attachment(cloud, disk, machine) or attachment
        return attachment.state == "attached"

    try:
        if not wait_until(attached, cloud.clock, timeouts.boot):
            raise CloudError(f"not attached after {timeouts.boot} s (timeouts.boot)")
    except CloudError as error:
        raise type(error)(f"Could not attach volume {disk.id} to {machine.id}: {error}") from error
    assert attachment is not None
    return attachment


def _attached_at_launch(cloud: RetryingCloud, disk: Ref, machine: Ref, timeouts: Timeouts) -> Attachment:
    attachment: Attachment | None = None

    def attached() -> bool:
        nonlocal attachment
        attachment = find_attachment(cloud, disk, machine)
        return attachment is not None and attachment.state == "attached"

    if not (wait_until(attached, cloud.clock, timeouts.detach) and attachment):
        raise CloudError(f"{machine.id} was bought with volume {disk.id}, but does not have it.")
    return attachment


def await_free(cloud: RetryingCloud, disk: Ref, timeouts: Timeouts) -> None:
    """Waits a while for a machine that is ending to give the disk up. If it doesn't, the launch says so."""

    def is_free() -> bool:
        found = cloud.find_disk(disk.region, disk.id)
        return not (found and found.attachments)

    wait_until(is_free, cloud.clock, timeouts.detach)


def detach(cloud: RetryingCloud, disk: Ref, machine: Ref, force: bool, timeouts: Timeouts) -> None:
    """Detaches the disk. Force risks unwritten data, so it comes only in the second half of the time.

    One that came with the launch stays until the machine is gone.
    """
    if takes_volumes_at_launch(disk.backend):
        return
    seconds = timeouts.detach / 2 if force else timeouts.detach
    try:
        if _try_detach(cloud, disk, machine, False, seconds):
            return
        if force and _try_detach(cloud, disk, machine, True, seconds):
            return
    except CloudError as error:
        raise type(error)(f"Could not detach volume {disk.id} from {machine.id}: {error}") from error
    advice = (
        "force_detach did not help; stop the machine, then try again"
        if force
        else "Unmount it and try again, or set force_detach: true on the volume, which risks unwritten data"
    )
    raise InUse(
        f"Volume {disk.id} is still attached to {machine.id} after {timeouts.detach} s "
        f"(timeouts.detach). {advice}."
    )


def delete_disk(cloud: RetryingCloud, disk: Ref, timeouts: Timeouts) -> None:
    """Deletes the disk. It waits for a detach that is under way, and never starts one."""
    try:
        cloud.retrying(InUse, seconds=timeouts.detach).delete_disk(disk)
    except CloudError as error:
        raise type(error)(
            f"Could not delete volume {disk.id} in {disk.backend} {disk.region}: {error}"
        ) from error


def find_attachment(cloud: Storage, disk: Ref, machine: Ref) -> Attachment | None:
    """Returns the disk's attachment to the machine, in any state."""
    found = cloud.find_disk(disk.region, disk.id)
    attachments = found.attachments if found else ()
    return next((item for item in attachments if item.machine.key == machine.key), None)


def _try_detach(cloud: RetryingCloud, disk: Ref, machine: Ref, force: bool, seconds: float) -> bool:
    """Returns whether the disk came off in time."""
    clock = cloud.clock
    deadline = clock.now() + seconds
    try:
        cloud.retrying(InUse, seconds=seconds).detach(disk, machine, force)
    except InUse:
        return False
    return wait_until(lambda: not find_attachment(cloud, disk, machine), clock, deadline - clock.now())
