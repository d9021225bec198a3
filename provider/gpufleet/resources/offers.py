"""Plans which nodes the stack keeps, releases and buys. Its delete sweeps up whatever is left."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from gpufleet.clouds import teardown
from gpufleet.clouds.backend_edits import apply_backend_edits
from gpufleet.clouds.catalog.source import OfferSource
from gpufleet.clouds.limits import read_limits
from gpufleet.errors import GpufleetError
from gpufleet.hosts.checkouts import fetch_all
from gpufleet.model.access import Route
from gpufleet.model.capacity import AccountRegions, CapacityPlan
from gpufleet.model.cloud import RETAIN_TAG, Account, Disk
from gpufleet.model.desired import DesiredState, Timeouts
from gpufleet.model.nodes import Node
from gpufleet.model.repos import RemoteRepo
from gpufleet.model.runs import RunRecord
from gpufleet.model.tasks import HostTasks
from gpufleet.model.waking import WakeReport
from gpufleet.parallel import in_parallel
from gpufleet.planning.capacity.company_rules import ssh_edit_notes, volume_key_warnings
from gpufleet.planning.capacity.edits import capacity_was_edited, jobs_touched_by_edits, unschedulable_faults
from gpufleet.planning.capacity.failures import with_saved_failures
from gpufleet.planning.capacity.inputs import CapacityInputs
from gpufleet.planning.capacity.limits import demands_of, limit_warnings
from gpufleet.planning.capacity.plan import plan_capacity
from gpufleet.planning.capacity.regions import accounts_in_use, with_regions, without_regions
from gpufleet.planning.capacity.renames import new_fleet_names, rename_notes, renamed_plan, renamed_state
from gpufleet.planning.capacity.termination import (
    dropped_clusters,
    groups_in_use,
    has_unfilled_cluster_order,
    nodes_released_first,
    terminated_by_offers,
)
from gpufleet.planning.capacity.warnings import sending_warnings
from gpufleet.planning.jobs.commits import repos_to_send, with_files_errors
from gpufleet.planning.jobs.record import tasks_of
from gpufleet.planning.nodes.billing import machine_record
from gpufleet.planning.nodes.power import to_deallocate
from gpufleet.planning.offers.filter import SearchOffers
from gpufleet.planning.volumes.protection import missing_retain_tag
from gpufleet.resources.support import format_1
from gpufleet.resources.support.archiving import record_machines, with_archived_runs
from gpufleet.resources.support.base import Props, Provider, Resource, keys_of, noting, pack, result_or_faults
from gpufleet.resources.support.cleanup import release_unused_addresses, sweep, terminate_nodes, vacate_nodes
from gpufleet.resources.support.deallocating import deallocate
from gpufleet.resources.support.observe import observe
from gpufleet.resources.support.outages import Outages
from gpufleet.resources.support.regions import find_regions_in_use, prune_regions, with_account_ids
from gpufleet.resources.support.reserved_slots import read_reservations
from gpufleet.resources.support.session import Session
from gpufleet.resources.support.tokenless import await_purchases


@dataclass(frozen=True)
class OffersArgs:
    owner: str
    wants: DesiredState
    fleet_envs: dict[str, str] = field(default_factory=dict)
    catalog: str | None = None


@dataclass(frozen=True)
class Remembered:
    """What the program has saved, and gives to `check`."""

    record: RunRecord | None = None  # None if none was ever saved
    plan: CapacityPlan = field(default_factory=CapacityPlan)  # stands for the stored one under `--replace`
    woken: WakeReport = WakeReport()  # by this operation
    # By uid. They have the host keys that the last launch pinned, which no stored plan has seen.
    routes: dict[str, Route] = field(default_factory=dict)
    release_idle: bool = False  # likewise, so it is not among the stored `wants`
    repos: dict[str, RemoteRepo] = field(default_factory=dict)  # by base name, each with its commit as `hash`
    interrupted: bool = False  # the last update was, and this is no preview


@dataclass(frozen=True)
class OffersResult:
    ended: tuple[str, ...] = ()  # the uids of the nodes that it terminated
    last_reports: HostTasks = field(default_factory=dict)  # of those that it vacated for a launch
    unswept: tuple[AccountRegions, ...] = ()  # abandoned regions whose sweep has yet to succeed
    untagged: tuple[AccountRegions, ...] = ()  # the accounts as they were, until an edit has been applied
    unarchived: tuple[str, ...] = ()  # the uids of the vacated nodes that no launch may terminate
    kept: tuple[Node, ...] = ()  # those of them that are in `unswept` regions, where no later plan looks


class OffersProvider(Provider[OffersArgs]):
    """Makes the CapacityPlan, from the record of runs that it is given. It stores the rest as `decision`."""

    args_type = OffersArgs
    is_essential = True

    def decide(self, old: Props[OffersArgs] | None, new: Props[OffersArgs]) -> dict[str, str]:
        session, args, desired = self.session, new.args, new.args.wants
        if old and old.args.owner != args.owner:
            raise GpufleetError(
                "The stack's Claim was replaced, which would orphan its machines. Run without --replace."
            )
        before = old.args.wants if old else DesiredState()
        saved = new.need("given", Remembered)
        previous = (
            old.need("decision", CapacityPlan) if old else _plan_before_first(session, args, saved.plan)
        )
        if saved.interrupted:
            await_purchases(session, previous, args.owner)
        previous = with_saved_failures(previous, saved.plan)
        names = new_fleet_names(desired, previous)
        previous, before = renamed_plan(previous, desired, names), renamed_state(before, names)
        outages = Outages(desired, before)
        previous = prune_regions(session, previous, desired, args.owner, outages)
        accounts = accounts_in_use(desired, previous)
        clouds = session.clouds(accounts)
        catalog = Path(args.catalog) if args.catalog else None
        offers = OfferSource(desired.accounts, catalog, clouds, session.clock)
        observation = observe(
            session,
            desired,
            previous,
            owner=args.owner,
            keys=keys_of(old, new),
            accounts=accounts,
            find_offer=offers.offer_of,
            outages=outages,
            routes=saved.routes,
            before=before,
        )
        observation = replace(observation, woken=saved.woken)
        # Here too, since a volume with no zone yet has no resource to declare it.
        session.declared.add_volumes(args.owner, desired.volumes)
        session.declared.archives.add((args.owner, desired.archive))
        given = saved.record
        record = given or (format_1.offers_record(old, observation.nodes) if old else None) or previous.record
        answered = tasks_of(observation.nodes, observation.probes)
        # A node that has ended since may have sent its runs to the last one.
        archives = [desired.archive, before.archive] if desired.archive else []
        record, doubts = with_archived_runs(session, archives, record, desired.jobs, args.owner, answered)
        unsent = sending_warnings(observation.nodes, observation.probes)
        now = session.clock.now()
        inputs = CapacityInputs(
            desired,
            previous,
            observation,
            args.owner,
            args.fleet_envs,
            now,
            record,
            before,
            saved.release_idle,
        )
        plan = _plan_with_repos(inputs, outages.around(offers.search), saved.repos)
        edited = jobs_touched_by_edits(desired, before, previous.unplaced)
        try:
            faults = unschedulable_faults({} if outages else plan.unplaced, edited)
        except GpufleetError as error:
            raise GpufleetError("\n".join([str(error), *plan.warnings])) from None
        reprice = plan.orders or capacity_was_edited(desired, before)  # else the catalog is not read
        known = () if reprice else previous.reservations
        reserved, expiring = (
            ((), []) if outages else read_reservations(desired, plan, known, clouds, offers.search, now)
        )
        cramped = limit_warnings(demands_of(plan.planned, read_limits(plan.planned, clouds)))
        rekeyed = volume_key_warnings(desired, before, plan)
        plan = replace(
            plan,
            reservations=reserved,
            top_prices=offers.top_prices(desired.cloud_fleets) if reprice else previous.top_prices,
            faults=(*outages.values(), *doubts, *plan.faults, *faults),
            warnings=tuple(
                dict.fromkeys([*plan.warnings, *expiring, *cramped, *rekeyed, *unsent, *offers.notes])
            ),
            notes=(*rename_notes(names), *plan.notes, *ssh_edit_notes(desired, before)),
        )
        plan = with_account_ids(session, with_regions(plan, desired, previous), previous)
        # The record stays here only until the program has saved it for the first time.
        return {"answer": pack(plan), "decision": pack(replace(plan, record=RunRecord()) if given else plan)}

    def has_work(self, old: Props[OffersArgs], new: Props[OffersArgs]) -> bool:
        plan, previous = new.need("decision", CapacityPlan), old.need("decision", CapacityPlan)
        return (
            bool(plan.orders or plan.leaving or plan.abandoned)
            or bool(_disks_to_tag(plan))
            or bool(to_deallocate(plan.nodes, plan.failed_backends))
            or bool(dropped_clusters(previous, new.args.wants))
            or has_unfilled_cluster_order(previous, plan)
            # `remove` gets only the outputs, so they must follow what it reads.
            or plan.territories != previous.territories
            or old.args.wants.timeouts != new.args.wants.timeouts
        )

    def apply(self, old: Props[OffersArgs] | None, new: Props[OffersArgs]) -> str:
        session, args, plan = self.session, new.args, new.need("decision", CapacityPlan)
        last = _last_result(old)
        tracked = (*last.unswept, *plan.territories, *plan.abandoned)
        accounts = {entry.account.backend: entry.account for entry in tracked}
        timeouts, faults = args.wants.timeouts, list[str]()
        # First of all, or a `destroy` after a failed launch would sweep a volume that is to be retained.
        for disk in _disks_to_tag(plan):
            with noting(faults):
                session.cloud(accounts[disk.ref.backend]).retag_disk(disk.ref, {RETAIN_TAG: "true"}, [])
        deallocate(session, to_deallocate(plan.nodes, plan.failed_backends), accounts)
        listed = {node.uid for node in (*plan.nodes, *plan.leaving)}
        unlisted = [node for node in last.kept if node.uid not in listed]
        now, leaving = session.clock.now(), (node for node in (*plan.leaving, *unlisted) if node.machine)
        record_machines(session, args.wants.archive, args.owner, [machine_record(n, now) for n in leaving])
        first, nodes = nodes_released_first(plan), [*terminated_by_offers(plan, args.wants), *unlisted]
        to_read = [*first, *(node for node in nodes if node.has_tasks and node not in first)]
        vacated = vacate_nodes(
            session, to_read, args.owner, accounts, keys_of(old, new), timeouts, args.wants.archive
        )
        faults += vacated.faults()
        # The last ones stay, in case the update that they were for ended before it had saved them.
        reports = vacated.reports or last.last_reports
        kept = tuple(node for node in nodes if node.uid in vacated.unarchived)
        nodes = [node for node in nodes if node not in kept]
        wait = not all(node.bare for node in nodes)
        ended = terminate_nodes(session, nodes, args.owner, accounts, timeouts, faults, wait)
        unswept = abandoned = (*plan.abandoned, *without_regions(last.unswept, plan.territories))
        with noting(faults):
            if not kept:  # a sweep would terminate them
                self._in_each_region(sweep, abandoned, args)
                unswept = ()
        untagged = _earlier_settings(session, old, plan, args.owner)
        with noting(faults):
            apply_backend_edits(session.cloud, args.owner, untagged, plan.territories)
            untagged = ()
        reachable = [each for each in plan.territories if each.account.backend not in plan.failed_backends]
        if old:
            previous = old.need("decision", CapacityPlan)
            with noting(faults):
                _delete_unowned_groups(session, previous, plan, args)
            # Before the launches, which may need the quota that a preempted node's address holds.
            self._in_each_region(release_unused_addresses, reachable, args)
        result = OffersResult(tuple(ended), reports, unswept, untagged, tuple(vacated.unarchived), kept)
        return result_or_faults(result, faults)

    def remove(self, old: Props[OffersArgs]) -> None:
        if old.args.owner not in self.session.declared.owners:
            plan = old.need("decision", CapacityPlan)
            await_purchases(self.session, plan, old.args.owner)
            self._in_each_region(sweep, (*plan.territories, *_last_result(old).unswept), old.args)

    def _in_each_region(
        self,
        action: Callable[[Session, Account, str, str, Timeouts], None],
        regions: Sequence[AccountRegions],
        args: OffersArgs,
    ) -> None:
        pairs = [(entry.account, region) for entry in regions for region in entry.regions]
        in_parallel(lambda pair: action(self.session, *pair, args.owner, args.wants.timeouts), pairs)


def _last_result(old: Props[OffersArgs] | None) -> OffersResult:
    return (old.get("result", OffersResult) if old else None) or OffersResult()


def _earlier_settings(
    session: Session, old: Props[OffersArgs] | None, plan: CapacityPlan, owner: str
) -> tuple[AccountRegions, ...]:
    """Returns the accounts whose `tags` and `ssh_cidrs` the shared resources may still have."""
    if old:
        earlier, previous = _last_result(old).untagged, old.need("decision", CapacityPlan)
        return (*earlier, *(each for each in previous.territories if each not in earlier))
    # `--replace` hides them, so whatever is set now is applied.
    hidden = plan.territories if owner in session.declared.existing_claims else ()
    return tuple(replace(each, account=Account(each.account.backend)) for each in hidden)


def _disks_to_tag(plan: CapacityPlan) -> list[Disk]:
    """Returns the disks that lack their retain tag, and that exist in a cloud which answers."""
    volumes = [
        v for v in plan.volumes if v.backend not in plan.failed_backends and v.name not in plan.lost_volumes
    ]
    return missing_retain_tag(volumes, plan.disks)


def _plan_with_repos(
    inputs: CapacityInputs, search: SearchOffers, repos: Mapping[str, RemoteRepo]
) -> CapacityPlan:
    """Returns a plan that buys and keeps no machine for a job whose commit the cache lacks and can't get.

    Only a plan tells which jobs are to start, and the others must need no git server.
    """
    plan, errors = plan_capacity(inputs, search), dict[str, str]()
    while failed := fetch_all(repos_to_send(plan, inputs.observation.probes, repos))[1]:
        errors |= failed
        jobs = with_files_errors(inputs.desired.jobs, errors)
        repos = {job: repo for job, repo in repos.items() if job not in errors}
        plan = plan_capacity(replace(inputs, desired=replace(inputs.desired, jobs=jobs)), search)
    return replace(plan, faults=(*plan.faults, *errors.values()))


def _plan_before_first(session: Session, args: OffersArgs, saved: CapacityPlan) -> CapacityPlan:
    """Returns what stands for the previous plan where none is stored.

    `--replace` hides the stored one. Unless we find the machines again, a launch would terminate them.
    """
    if not (args.owner in session.declared.existing_claims and args.wants.cloud_fleets):
        return saved
    regions = (find_regions_in_use(session, account, args.owner) for account in args.wants.accounts)
    return replace(saved, territories=tuple(regions))


def _delete_unowned_groups(
    session: Session, previous: CapacityPlan, plan: CapacityPlan, args: OffersArgs
) -> None:
    """Deletes the placement groups that an interrupted launch made for clusters that were since removed."""
    fleets = dropped_clusters(previous, args.wants)
    in_use = groups_in_use(plan, args.wants)
    for entry in plan.territories if fleets else ():
        cloud = session.cloud(entry.account)
        for region in entry.regions:
            for group in cloud.groups(region, args.owner):
                if group.owner == args.owner and group.fleet in fleets and group.ref.key not in in_use:
                    teardown.delete_group(cloud, group.ref, args.wants.timeouts)


class Offers(Resource, module="gpufleet", name="Offers"):
    provider_type = OffersProvider
