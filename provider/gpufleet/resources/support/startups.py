"""Gives new cloud nodes their shims, and waits for the start-ups of many nodes together."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

from gpufleet.clock import wait_until
from gpufleet.errors import GpufleetError
from gpufleet.hosts.errors import HostError, HostKeyChanged, Unreachable
from gpufleet.hosts.shim_client import ShimClient
from gpufleet.model.access import Keyring, Route
from gpufleet.model.cloud import Account, Machine
from gpufleet.model.desired import Timeouts
from gpufleet.model.node_settings import Startup
from gpufleet.model.tasks import HostReport, StartupReport
from gpufleet.parallel import in_parallel
from gpufleet.planning.nodes.booting import boot_seconds
from gpufleet.planning.nodes.routes import with_pinned_key
from gpufleet.resources.support.base import log
from gpufleet.resources.support.session import Session
from gpufleet.text import format_all_names

_OTHER_STEPS_SECONDS = 1200  # more than the shim allows the steps before and after a script
_PROGRESS_SECONDS = 60
_STEPS = {"system": "its system", "script": "its startup script", "fabric": "Fabric Manager"}


@dataclass
class StartingNode:
    """A node whose start-up is waited for, followed by what has come of that."""

    name: str
    machine: Machine
    account: Account
    route: Route
    holder: str = ""  # for which to install the shim, if it is to be
    startup: Startup | None = None  # for a node that has no shim yet
    is_first_contact: bool = False  # this operation has pinned its host key, and has sent it nothing

    report: HostReport | None = None
    silent_since: float | None = None
    error: str = ""  # why it is no longer waited for
    is_silent: bool = False  # which is no fault

    @property
    def progress(self) -> StartupReport | None:
        return self.report.startup if self.report else None

    @property
    def has_started_up(self) -> bool:
        """Returns whether its start-up has ended, well or not."""
        return bool(self.report) and not (self.progress and self.progress.state == "running")


def await_startups(
    session: Session, nodes: Sequence[StartingNode], keys: Keyring, timeouts: Timeouts
) -> None:
    """Returns once each node has started up or has an error."""
    clock, waiting = session.clock, list(nodes)
    began, shown_at = clock.now(), None
    session.forget_listings()  # they may be from before the launch

    def all_ended() -> bool:
        nonlocal waiting, shown_at
        in_parallel(lambda node: _poll(session, node, keys, timeouts), waiting)
        waiting = [node for node in waiting if not (node.has_started_up or node.error)]
        now = clock.now()
        if waiting and (shown_at is None or now - shown_at >= _PROGRESS_SECONDS):
            shown_at = now
            log(_progress(waiting, now - began))
        return not waiting

    # The shim keeps a script to its limit, but one that reboots its node gets that time again.
    seconds = 2 * timeouts.startup + _OTHER_STEPS_SECONDS
    wait_until(all_ended, clock, seconds)
    for node in waiting:
        node.error = f"its start-up has not ended in {seconds} s. Its startup script may keep rebooting it."


def _poll(session: Session, node: StartingNode, keys: Keyring, timeouts: Timeouts) -> None:
    """Asks the node for its report. It first installs the shim, if that is missing or down."""
    try:
        with session.open_transport(node.route, keys, timeouts.connect) as transport:
            shim, node.route, node.is_first_contact = ShimClient(transport), transport.route, False
            report = shim.observe() if node.report or not node.holder else None
            if node.holder and not (report and report.shim_running):
                report = shim.install(node.holder, node.startup)
            node.report, node.silent_since = report, None
    except Unreachable as error:
        if not _may_be_rebooting(session, node, timeouts):
            node.error, node.is_silent = str(error), True
    except HostError as error:
        is_verified = node.route.target and node.route.target.verified
        if isinstance(error, HostKeyChanged) and node.is_first_contact and not is_verified:
            # cloud-init may have replaced the key since. Nothing has been sent, so this is the first contact.
            node.route = with_pinned_key(node.route, None)
        elif isinstance(error, HostKeyChanged) or not _may_be_rebooting(session, node, timeouts):
            node.error = str(error)


def _may_be_rebooting(session: Session, node: StartingNode, timeouts: Timeouts) -> bool:
    """Returns whether a node that gave no report is worth waiting for. Its script may have rebooted it."""
    definition = node.progress or node.startup
    if not (definition and definition.digest):
        return False
    now = session.clock.now()
    node.silent_since = now if node.silent_since is None else node.silent_since
    with suppress(GpufleetError):
        machine = session.find_machine(node.account, node.machine.owner, node.machine.ref, cached=True)
        if machine is None or machine.state != "running":
            return False
    return now - node.silent_since < boot_seconds(timeouts, node.machine)


def _progress(waiting: Sequence[StartingNode], seconds: float) -> str:
    names, first = format_all_names(node.name for node in waiting), waiting[0]
    text = f"Starting up{f' for {seconds // 60:.0f} min' if seconds >= 60 else ''}: {names}."
    if first.silent_since is not None or not first.progress:
        return f"{text} {first.name} does not answer, and may be rebooting"
    return ": ".join(
        [f"{text} {first.name} waits for {_STEPS[first.progress.step]}", *first.progress.output[-1:]]
    )
