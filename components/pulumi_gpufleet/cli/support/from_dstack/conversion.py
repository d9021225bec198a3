"""Makes a stack of dstack files. It leaves out each file that would fail `validate` or `plan`."""

import math
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from gpufleet.convert import desired_state_of
from gpufleet.model.backends import CLOUDS, DEFAULT_CLOUD
from gpufleet.model.desired import DesiredState
from gpufleet.model.members import base_name
from gpufleet.spec.diagnostics import SpecError, format_value
from gpufleet.spec.fleets import FleetSpec
from gpufleet.spec.job_parts import name_for_rank
from gpufleet.spec.jobs import JobSpec
from gpufleet.spec.load import parse_stack
from gpufleet.spec.provisioning import ProvisioningSpec
from gpufleet.spec.variables import UNSET
from gpufleet.spec.volumes import VolumeSpec
from gpufleet.views.offline_plan import OfflinePlan
from gpufleet.views.outputs import hourly_cost
from pulumi_gpufleet.cli.support.from_dstack.added_fleets import (
    AddedFleet,
    cloud_fleets,
    missing_fleets,
    own_fleet,
    stays_up,
)
from pulumi_gpufleet.cli.support.from_dstack.files import DstackFile, by_file, entries
from pulumi_gpufleet.cli.support.from_dstack.profile import Profile
from pulumi_gpufleet.cli.support.from_dstack.trial import Fit, Trial, fit_on_ssh_hosts

HEADROOM = 2  # the budget over the planned cost, which lets a launch fail over to dearer offers
_LOOSEN = "Ask for less, or add a fleet that suits it. `gpufleet offers` lists what the clouds sell."
_ALLOW_BUYING = "dstack's machines are not adopted. To buy one, remove creation_policy and instances."


@dataclass(frozen=True)
class Conversion:
    """A stack's keys, with no prefix, and what its first `up` would do. It has no plan with no file."""

    files: Sequence[DstackFile]
    profile: Profile
    config: dict[str, Any] = field(default_factory=dict)
    added: Mapping[str, AddedFleet] = field(default_factory=dict)
    fits: Mapping[str, Fit] = field(default_factory=dict)  # by job
    plan: OfflinePlan | None = None

    @property
    def included(self) -> list[DstackFile]:
        return [file for file in self.files if not file.errors]


def convert(files: Sequence[DstackFile], folder: Path, kind: str, profile: Profile) -> Conversion:
    """Returns the stack for `folder`, and gives each file that it leaves out the errors that say why."""
    trial = Trial()
    # A file that goes may take a fleet, a volume or a predecessor of the others with it, or free its name.
    while kept := _first_of_each_name(files):
        attempt = _Attempt(list(kept.values()), folder, kind, profile, trial)
        if conversion := attempt.conversion(files):
            for file in files:
                if not file.errors and (first := kept[file.identity]) is not file:
                    file.errors = [_repeated_name(file, first)]
            return conversion
    return Conversion(files, profile)


def _first_of_each_name(files: Sequence[DstackFile]) -> dict[object, DstackFile]:
    first: dict[object, DstackFile] = {}
    for file in files:
        if not file.errors:
            first.setdefault(file.identity, file)
    return first


def _repeated_name(file: DstackFile, first: DstackFile) -> str:
    words = re.findall(r"[a-z][a-z0-9]*", file.include.lower().rpartition(".")[0])
    example = "-".join(word for word in words if word != "dstack")[:41]
    advice = f"Write name: {example if example not in ('', file.name) else 'another-name'} in it."
    return f"its name {format_value(file.name)} is also that of {first.include}. {advice}"


def _with_only(desired: DesiredState, names: Collection[str]) -> DesiredState:
    """Returns the desired state with only these of its jobs."""
    jobs = (job for job in desired.jobs if base_name(job.name) in names)
    return replace(
        desired, jobs=tuple(replace(job, after=tuple(n for n in job.after if n in names)) for job in jobs)
    )


class _Attempt:
    """One try at a stack of some files, which ends at the first step that finds errors in any of them."""

    def __init__(
        self, files: Sequence[DstackFile], folder: Path, kind: str, profile: Profile, trial: Trial
    ) -> None:
        self._files, self._folder, self._kind, self._profile = files, folder, kind, profile
        self._trial = trial
        self._by_identity = {file.identity: file for file in files}
        self._jobs = entries(files, JobSpec)
        self._fleets = entries(files, FleetSpec)
        self._volumes = entries(files, VolumeSpec)

    @property
    def _failed(self) -> bool:
        return any(file.errors for file in self._files)

    def conversion(self, all_files: Sequence[DstackFile]) -> Conversion | None:
        """Returns the stack, or None once it has given some of the files errors."""
        self._refuse_missing_volumes()
        if self._failed:
            return None
        # At first each job has an added fleet to fall back on, unless included SSH hosts may run it.
        on_ssh = {
            name for name, job in self._jobs.items() if isinstance(fit_on_ssh_hosts(job, self._fleets), Fit)
        }
        spare = self._added_fleets(self._jobs.keys() - on_ssh)
        clouds = self._clouds(spare)
        if not (desired := self._desired(self._config(spare, clouds))):
            return None
        self._refuse_fleets_with_no_offers(desired)
        fits = {} if self._failed else self._fit_jobs(desired, spare)
        if self._failed:
            return None
        added = self._added_fleets({name for name, fit in fits.items() if fit.fleet not in self._fleets})
        config = self._config(added, self._clouds_in_use(clouds, added, fits))
        if not (desired := self._desired(config)):
            return None
        # A plan that contacts no SSH host would buy machines for the jobs that are meant for those.
        plan = self._trial.plan(_with_only(desired, {name for name, fit in fits.items() if fit.nodes}))
        if cost := max(hourly_cost(plan.nodes), self._cost_of_taking_turns(fits)):
            config["budget"] = math.ceil(HEADROOM * cost)
        return Conversion(all_files, self._profile, config, added, fits, plan)

    def _cost_of_taking_turns(self, fits: Mapping[str, Fit]) -> float:
        """Returns the hourly cost of the jobs that stay up, with the dearest of the others beside them."""
        costs = {name: hourly_cost(fit.nodes) for name, fit in fits.items()}
        staying = sum(cost for name, cost in costs.items() if stays_up(self._jobs[name]))
        return staying + max([0, *(cost for name, cost in costs.items() if not stays_up(self._jobs[name]))])

    def _refuse_missing_volumes(self) -> None:
        for name, job in self._jobs.items():
            for index, mount in enumerate(job.volumes):
                names = (name_for_rank(each, rank) for each in mount.name or () for rank in range(job.nodes))
                if missing := next((each for each in names if each not in self._volumes), None):
                    self._by_identity[JobSpec, name].errors.append(
                        f"volumes[{index}]: no included file declares {format_value(missing)}. Write a file "
                        "with type: volume, its backend and region, and the volume_id of dstack's disk or a "
                        f"size for a new one. Or mount a host's folder: /mnt/{missing}:{mount.path}."
                    )

    def _refuse_fleets_with_no_offers(self, desired: DesiredState) -> None:
        for fleet in desired.cloud_fleets:
            if fleet.name in self._fleets and (obstacle := self._trial.fleet_obstacle(desired, fleet)):
                error = f"it could buy nothing: {obstacle.rstrip('.')}. {_LOOSEN}"
                self._by_identity[FleetSpec, fleet.name].errors.append(error)

    def _fit_jobs(self, desired: DesiredState, spare: Mapping[str, AddedFleet]) -> dict[str, Fit]:
        """Returns each job's fit, on an included fleet if it has one. It refuses the jobs that have none."""
        records = {base_name(job.name): job for job in desired.jobs}
        fits = {}
        for name, job in self._jobs.items():
            own = {each: fleet.spec for each, fleet in spare.items() if name in fleet.jobs}
            for fleets in filter(None, (self._fleets, own)):
                fit = on_ssh = fit_on_ssh_hosts(job, fleets)
                if not isinstance(fit, Fit) and not (on_ssh and all(f.ssh_config for f in fleets.values())):
                    fit = self._trial.fit(desired, records[name], fleets)
                if isinstance(fit, Fit):
                    fits[name] = fit
                    break
            else:
                advice = _ALLOW_BUYING if job.instances or job.creation_policy == "reuse" else _LOOSEN
                self._by_identity[JobSpec, name].errors.append(f"it fits nothing: {fit}. {advice}")
        return fits

    def _added_fleets(self, homeless: Collection[str]) -> dict[str, AddedFleet]:
        """Returns the fleets for these jobs, and those that any job names but no file declares."""
        jobs = {n: job for n, job in self._jobs.items() if n in homeless or missing_fleets(job, self._fleets)}
        if self._kind == "cloud":
            return cloud_fleets(jobs, self._fleets, self._profile.keys)
        return own_fleet(jobs, self._fleets, local=self._kind == "local")

    def _clouds(self, added: Mapping[str, AddedFleet]) -> set[str]:
        """Returns few clouds that have the volumes, and sell a machine for each cloud fleet and its jobs."""
        buyers: list[ProvisioningSpec] = [fleet for fleet in self._fleets.values() if fleet.in_cloud]
        if buyers or self._kind == "cloud":
            for name in dict.fromkeys(name for fleet in added.values() for name in fleet.jobs):
                job = self._jobs[name]
                unset = {
                    key: value for key, value in self._profile.keys.items() if not getattr(job, key, None)
                }
                buyers.append(job.model_copy(update=unset))
        # One that no cloud suits still gets a cloud, whose offers say why.
        choices = [
            self._trial.sellers(buyer) or [c for c in CLOUDS if c in (buyer.supported_backends or CLOUDS)]
            for buyer in buyers
        ]
        clouds = {volume.backend for volume in self._volumes.values()}
        for choice in sorted(choices, key=len):
            if clouds.isdisjoint(choice):
                clouds.add(choice[0] if choice else DEFAULT_CLOUD)
        return clouds

    def _clouds_in_use(
        self, clouds: set[str], added: Mapping[str, AddedFleet], fits: Mapping[str, Fit]
    ) -> set[str]:
        """Returns those of `clouds` that are still needed, now that each job has its fleet."""
        used = {node.backend for fit in fits.values() for node in fit.nodes}
        used |= {volume.backend for volume in self._volumes.values()}
        for fleet in (*self._fleets.values(), *(fleet.spec for fleet in added.values())):
            if fleet.in_cloud and used.isdisjoint(sellers := self._trial.sellers(fleet) or clouds):
                used.update(sellers)
        return clouds & used

    def _config(self, added: Mapping[str, AddedFleet], clouds: Collection[str]) -> dict[str, Any]:
        secrets = sorted({name for file in self._files for name in file.references("secrets")})
        return {
            "outputs": "summary",
            "default_image": "dstack",
            "backends": {name: {} for name in CLOUDS if name in clouds},
            "secrets": dict.fromkeys(secrets, UNSET),
            "include": [file.include for file in self._files],
            "fleets": {name: fleet.keys for name, fleet in added.items()},
        }

    def _desired(self, config: Mapping[str, Any]) -> DesiredState | None:
        """Returns the stack's desired state, or None once it has given its errors to their files."""
        try:
            return desired_state_of(parse_stack(config, self._folder))
        except SpecError as error:
            errors = by_file(error.errors, self._files)
            if errors.keys() == {None}:
                raise
        for file in self._files:
            file.errors = errors.get(file, [])
        return None
