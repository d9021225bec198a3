"""Terminates what a launch bought and cannot use, and deletes what was made for it."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial

from gpufleet.clock import wait_until
from gpufleet.clouds.errors import CloudError
from gpufleet.clouds.launch.state import VISIBLE_SECONDS, CloudRegion, LaunchState, PendingNode, cloud_region
from gpufleet.clouds.teardown import delete_group, release_unused_addresses, terminate
from gpufleet.errors import GpufleetError
from gpufleet.model.backends import capabilities
from gpufleet.model.cloud import Machine
from gpufleet.parallel import in_parallel
from gpufleet.planning.capacity.failover import format_node_names


class NotRemoved(CloudError):
    """A machine would not go, after all the time that it was allowed."""


def terminate_machines(state: LaunchState, machines: Sequence[Machine]) -> None:
    """Terminates the machines, and returns once they are confirmed gone."""

    def terminate_in(region: CloudRegion) -> str:
        names = {machine.ref: machine.name for machine in machines if cloud_region(machine.ref) == region}
        try:
            terminate(state.clouds[region[0]], names, state.timeouts, wait=True, owner=state.owner)
        except CloudError as error:
            state.stuck.update(ref.id for ref in names)
            return str(error)
        state.emptied.add(region)
        return ""

    if not machines:
        return
    state.log(f"Terminating {format_node_names(state.order.fleet, {machine.slot for machine in machines})}")
    regions = sorted({cloud_region(machine.ref) for machine in machines})
    if errors := list(filter(None, in_parallel(terminate_in, regions))):
        raise NotRemoved("\n".join(errors))


def terminate_nodes(state: LaunchState, nodes: Sequence[PendingNode]) -> None:
    """Terminates held nodes. They stay held until then, so that an interruption still rolls them back."""
    unseen = [node.machine.ref for node in nodes if not node.was_listed]

    def all_listed() -> bool:
        listed = state.list_machines(map(cloud_region, unseen))
        return {ref.id for ref in unseen} <= {machine.ref.id for machine in listed}

    if unseen:
        # "Not found" proves nothing about a machine that has never shown up, so give it time to.
        seconds = max(node.since for node in nodes) + VISIBLE_SECONDS - state.clock.now()
        with suppress(CloudError):
            wait_until(all_listed, state.clock, seconds)
    terminate_machines(state, [node.machine for node in nodes])
    for node in nodes:
        del state.nodes[node.machine.slot]


def terminate_untracked(state: LaunchState) -> None:
    """Terminates what a call with no known outcome bought, wherever the launch has been.

    With no tokens, so may a call of an interrupted `up` have done, anywhere that the order allows.
    """

    def appeared() -> bool:
        listed = state.list_machines(state.unconfirmed_tokens.values())
        return state.unconfirmed_tokens.keys() <= {machine.token for machine in listed}

    if state.unconfirmed_tokens and not wait_until(appeared, state.clock, VISIBLE_SECONDS):
        for backend, region in sorted(tokenless_regions(state) & {*state.unconfirmed_tokens.values()}):
            state.log_once(
                f"warning: a launch in {backend} {region} had no known outcome, and its machine may yet "
                "appear. Run `pulumi up` or `gpufleet orphans` in a few minutes."
            )
    untracked = state.untracked(state.list_machines(state.touched | tokenless_regions(state)))
    terminate_machines(state, [machine for machine in untracked if machine.ref.id not in state.stuck])


def tokenless_regions(state: LaunchState) -> set[CloudRegion]:
    """Returns the regions that the launch could buy in, on the clouds that have no tokens."""
    return {region for region in state.regions if not capabilities(region[0]).tokens}


def roll_back(state: LaunchState) -> list[str]:
    """Terminates all that the launch bought. Returns what went wrong on the way."""
    errors = []
    nodes = [node for node in state.nodes.values() if node.machine.ref.id not in state.stuck]
    steps: tuple[Callable[[], None], ...] = (
        lambda: terminate_nodes(state, nodes),
        lambda: terminate_untracked(state),
    )
    for step in steps:
        try:
            step()
        except NotRemoved as error:
            errors.append(str(error))
        except GpufleetError as error:
            errors.append(f"Could not check for machines that are left: {error}")
    return errors


def delete_unused_resources(state: LaunchState) -> None:
    """Deletes unused placement groups and addresses. Failing here is no reason to lose good nodes."""
    # A cluster's addresses come before its machines, so an attempt that bought none may have left some.
    tried = state.touched if state.order.cluster and state.failures else set()
    for backend, region in sorted(state.emptied | tried):
        try:
            release_unused_addresses(state.clouds[backend], region, state.owner, state.timeouts)
        except CloudError as error:
            state.log(f"Could not release unused addresses in {region}; `pulumi destroy` will: {error}")
    if state.order.cluster and not state.stuck:
        in_parallel(partial(_delete_unused_groups, state), sorted(state.regions | state.touched))


def _delete_unused_groups(state: LaunchState, region: CloudRegion) -> None:
    cloud = state.clouds[region[0]]
    used = [state.order.group, *(node.machine.group for node in state.nodes.values())]
    kept = state.kept_groups | {ref.id for ref in used if ref}
    try:
        listed = cloud.groups(region[1], state.owner)
        refs = [
            group.ref for group in listed if (group.owner, group.fleet) == (state.owner, state.order.fleet)
        ]
        refs += [ref for ref in state.groups if cloud_region(ref) == region]
        for ref in {ref.id: ref for ref in refs if ref.id not in kept}.values():
            delete_group(cloud, ref, state.timeouts)
    except CloudError as error:
        state.log(f"An unused placement group may be left until `pulumi destroy`: {error}")
