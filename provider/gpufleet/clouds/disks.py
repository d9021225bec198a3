"""Attaching, detaching and deleting volumes, each to its end or to an error within a bound."""

from gpufleet.clock import Clock, wait_until
from gpufleet.clouds.errors import CloudError, InUse
from gpufleet.clouds.protocol import Storage
from gpufleet.clouds.retry import with_retries
from gpufleet.model.cloud import Attachment, Ref
from gpufleet.model.desired import Timeouts


def attach(
    cloud: Storage, disk: Ref, machine: Ref, read_only: bool, timeouts: Timeouts, clock: Clock
) -> Attachment:
    attachment: Attachment | None = None
    deadline = clock.now() + timeouts.boot

    def attached() -> bool:
        nonlocal attachment
        if attachment is not None:
            attachment = _attachment(cloud, disk, machine, clock)
        # Asking again is harmless, and restarts an attachment that failed or was on its way out.
        if attachment is None:
            attachment = with_retries(
                lambda: cloud.attach(disk, machine, read_only), clock, deadline - clock.now(), also=(InUse,)
            )
            if attachment.state == "attaching":
                attachment = _attachment(cloud, disk, machine, clock) or attachment
        return attachment.state == "attached"

    try:
        if not wait_until(attached, clock, timeouts.boot):
            raise CloudError(f"not attached after {timeouts.boot} s (timeouts.boot)")
    except CloudError as error:
        raise type(error)(f"Could not attach volume {disk.id} to {machine.id}: {error}") from error
    assert attachment is not None
    return attachment


def detach(cloud: Storage, disk: Ref, machine: Ref, force: bool, timeouts: Timeouts, clock: Clock) -> None:
    """Force risks unwritten data, so even where allowed, the plain way gets the first half of the time."""
    seconds = timeouts.detach / 2 if force else timeouts.detach
    try:
        if _detached(cloud, disk, machine, False, seconds, clock):
            return
        if force and _detached(cloud, disk, machine, True, seconds, clock):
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


def delete_disk(cloud: Storage, disk: Ref, timeouts: Timeouts, clock: Clock) -> None:
    """Waits for a detach that is under way, and never starts one."""
    try:
        with_retries(lambda: cloud.delete_disk(disk), clock, timeouts.detach, also=(InUse,))
    except CloudError as error:
        raise type(error)(
            f"Could not delete volume {disk.id} in {disk.backend} {disk.region}: {error}"
        ) from error


def is_attached(cloud: Storage, disk: Ref, machine: Ref, clock: Clock) -> bool:
    return _attachment(cloud, disk, machine, clock) is not None


def _detached(cloud: Storage, disk: Ref, machine: Ref, force: bool, seconds: float, clock: Clock) -> bool:
    deadline = clock.now() + seconds
    try:
        with_retries(lambda: cloud.detach(disk, machine, force), clock, seconds, also=(InUse,))
    except InUse:
        return False
    return wait_until(lambda: not is_attached(cloud, disk, machine, clock), clock, deadline - clock.now())


def _attachment(cloud: Storage, disk: Ref, machine: Ref, clock: Clock) -> Attachment | None:
    found = with_retries(lambda: cloud.find_disk(disk.region, disk.id), clock)
    attachments = found.attachments if found else ()
    # Azure gives one id back in varying letter case.
    return next((item for item in attachments if item.machine.id.lower() == machine.id.lower()), None)
