"""Turns a component's arguments into the checked records that its resources take."""

import asyncio
import hmac
import importlib
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import pulumi

from gpufleet.convert import FleetEnv, desired_state_of, offline_route, programs_of, resolve_fleet_envs
from gpufleet.convert.containers import default_container
from gpufleet.convert.repos import remote_repos_of
from gpufleet.errors import GpufleetError
from gpufleet.model.access import Keyring, Route, stack_key
from gpufleet.model.cloud import STACK_TAG, Account, Container, Network
from gpufleet.model.desired import DesiredState, Job
from gpufleet.model.job_plan import SavedPlan
from gpufleet.model.members import base_name
from gpufleet.model.tasks import Program
from gpufleet.model.workloads import CONTAINER_DIGITS, DEFAULT_CONTAINER
from gpufleet.planning.jobs.commits import with_files_errors
from gpufleet.resources.claim import Claim, ClaimArgs, StackIdentity
from gpufleet.resources.support.base import unpack
from gpufleet.spec import Login, SpecError, parse_stack
from gpufleet.spec.stack import Outputs
from gpufleet.spec.unknown import holds_unknown
from pulumi_gpufleet.project import stack_label
from pulumi_gpufleet.watch_request import WatchRequest
from pulumi_gpufleet.wiring.digests import Digests, digest_of, local_host
from pulumi_gpufleet.wiring.faults import Faults
from pulumi_gpufleet.wiring.guard import Guard
from pulumi_gpufleet.wiring.job_files import JobFiles, as_deployed, read_job_files
from pulumi_gpufleet.wiring.left_out import LeftOut
from pulumi_gpufleet.wiring.memory import Memory
from pulumi_gpufleet.wiring.refused_secrets import with_matrix_secrets_refused, with_secret_scripts_refused
from pulumi_gpufleet.wiring.registration import child_of, resolve
from pulumi_gpufleet.wiring.reruns import requested_jobs
from pulumi_gpufleet.wiring.roster import RootComponent, SavedRoster

NO_PLANS = "gpufleet plans anew in each update and cannot follow a saved plan, so run without --plan"


@dataclass(frozen=True)
class Context:
    """A component's checked configuration and identity, from which all its children are registered."""

    root: pulumi.ComponentResource
    name: str
    claim: Claim
    identity: StackIdentity
    memory: Memory
    faults: Faults
    desired: DesiredState
    catalog: Path | None
    keyring: Keyring
    programs: dict[str, Program]  # by base name
    default_container: Container  # of a node that is bought for no job
    files: JobFiles
    envs: dict[str, FleetEnv]
    sources: tuple[pulumi.Resource, ...]  # the resources that the configuration came from
    outputs: Outputs
    watch: WatchRequest | None  # in the watcher's `up`

    @property
    def owner(self) -> str:
        return self.identity.owner

    @property
    def env_fingerprints(self) -> dict[str, str]:
        return {fleet: env.fingerprint for fleet, env in self.envs.items() if env.fingerprint}

    @property
    def upload_digests(self) -> dict[str, str]:
        return self.files.digests

    async def uploads_to_send(self, jobs: Iterable[str]) -> dict[str, str]:
        """Returns the digests that can be packed, by base name, once the cache has these jobs' commits.

        A job whose commit can't be fetched still starts on a host that has its files.
        """
        names, errors = set(map(base_name, jobs)), dict[str, str]()
        if repos := {job: repo for job, repo in self.files.repos.items() if job in names}:
            from gpufleet.hosts.checkouts import fetch_all

            _, errors = await asyncio.to_thread(fetch_all, repos)
        for error in errors.values():
            pulumi.log.warn(error, self.root)
        return {job: digest for job, digest in self.files.sendable.items() if job not in errors}

    def child_name(self, name: str) -> str:
        return f"{self.name}-{name}"


def stack_tag() -> dict[str, str]:
    """Returns the tag that names this stack in a cloud."""
    return {STACK_TAG: stack_label(pulumi.get_project(), pulumi.get_stack())}


async def build_context(
    root: RootComponent, name: str, config: Mapping[str, Any], base_dir: Path, *, buys: bool = True
) -> Context | LeftOut:
    """Checks the configuration, registers the Claim and any managed networks, and returns the context.

    Every diagnostic is raised here, before any resource is touched. An operation that does not check the
    Claim leaves the component out.
    """
    guard, memory = Guard.of_operation(), Memory(root, name)
    await memory.begin_operation(guard.program)
    sources: set[pulumi.Resource] = set()
    config = await with_matrix_secrets_refused({k: v for k, v in config.items() if v is not None}, sources)
    config = await with_secret_scripts_refused(config, sources)
    spec = parse_stack(await resolve(config, sources), base_dir)
    for warning in spec.warnings:
        pulumi.log.warn(warning, root)
    keyring: Keyring = {}
    routes = _RouteResolver(keyring)
    desired = desired_state_of(spec, routes, os.environ)
    if routes.diagnostics:
        raise SpecError(list(routes.diagnostics))
    programs, envs = programs_of(spec, os.environ, Path.cwd()), resolve_fleet_envs(spec, os.environ)
    repos = remote_repos_of(spec, os.environ)

    args = ClaimArgs(
        buys and bool(desired.cloud_fleets), pulumi.runtime.is_dry_run(), _backends_to_buy_from(desired)
    )
    await memory.open()
    values = digest_of(desired, *programs.values(), *envs.values(), *local_host(desired))
    guard.check_values(name, memory.digests, values)
    claim = Claim(name, args, _claim_options(root, sources), payload="", given=memory.identity)
    payload = await claim.payload.future()
    if payload:
        # Users' resources depend on each child, and may be deleted along with one that is deleted first.
        root._childResources.discard(claim)
    if not await claim.was_checked():
        # The Claim is made first and deleted last, so without one the state has nothing to keep.
        roster = await memory.complete_roster() if payload else SavedRoster()
        if roster is None:
            raise GpufleetError(
                f"{name}: the last update was cut short or made by an earlier gpufleet, "
                "so run without --target, --exclude and --run-program."
            )
        networks = [_managed_network(a, root, name) for a in desired.accounts if buys and a.managed_network]
        return LeftOut(root, roster, (*sources, *networks))
    if not payload:  # under --continue-on-error
        raise GpufleetError(f"{name} was skipped, since a resource in its configuration failed.")
    identity = unpack(payload, StackIdentity)
    jobs = tuple(_salted_jobs(desired.jobs, identity.salt))
    desired = replace(desired, default_container=_salted_container(desired.default_container, identity.salt))
    saved = await memory.saved_plan() if repos else SavedPlan()
    files = await read_job_files(jobs, programs, repos, saved, requested_jobs(name, jobs) if repos else set())
    if guard.request and memory.digests:
        files = as_deployed(files, memory.digests, guard.request)
    for warning in files.warnings:
        pulumi.log.warn(warning, root)
    memory.commits = files.commits
    await memory.begin_update(Digests(guard.program, values, files.deployed))
    if identity.private_key:
        keyring[stack_key(identity.owner)] = identity.private_key
    if buys:
        desired = replace(
            desired, accounts=tuple([await _with_networks(a, root, name, sources) for a in desired.accounts])
        )

    return Context(
        root=root,
        name=name,
        claim=claim,
        identity=identity,
        memory=memory,
        faults=Faults.of_operation(),
        desired=replace(desired, jobs=with_files_errors(jobs, files.errors)),
        catalog=spec.catalog,
        keyring=keyring,
        programs=programs,
        default_container=default_container(spec, os.environ),
        files=files,
        envs={
            fleet: replace(env, fingerprint=_salted(env.fingerprint, identity.salt))
            for fleet, env in envs.items()
        },
        sources=tuple(sources),
        outputs=spec.outputs,
        watch=guard.request,
    )


def _salted(fingerprint: str, salt: str) -> str:
    return fingerprint and hmac.new(salt.encode(), fingerprint.encode(), "sha256").hexdigest()[:24]


def _salted_container(digest: str, salt: str) -> str:
    """Leaves the default one as it is, so that a Scheduler's jobs can suit a Fleet's nodes."""
    return digest if digest == DEFAULT_CONTAINER else _salted(digest, salt)[:CONTAINER_DIGITS]


def _salted_jobs(jobs: Sequence[Job], salt: str) -> Iterator[Job]:
    """Yields each job with its fingerprints salted, which a matrix's members share."""
    shared: dict[str, dict[str, Any]] = {}
    for job in jobs:
        if (name := base_name(job.name)) not in shared:
            shared[name] = {
                "fingerprint": _salted(job.fingerprint, salt),
                "literal_fingerprint": _salted(job.literal_fingerprint, salt),
                "container_digest": _salted_container(job.container_digest, salt),
                "key_digests": {key: _salted(digest, salt)[:8] for key, digest in job.key_digests.items()},
            }
        yield replace(job, **shared[name])


def _claim_options(root: pulumi.Resource, sources: set[pulumi.Resource]) -> pulumi.ResourceOptions:
    """Returns the options by which the Claim, as the first resource, stands guard for the others."""
    opts = child_of(root, *sources)  # so that `--target-dependents` takes in all of them or none
    opts.delete_before_replace = True  # its delete refuses a `--replace` that would lose things
    # A program is not told of `--plan`. The engine compares this option with the preview's before it compares
    # the props, which it would print with their secrets, and it quotes the difference. The option changes
    # nothing else, but the two lists must be equally long, or the engine panics.
    opts.additional_secret_outputs = ["payload" if pulumi.runtime.is_dry_run() else NO_PLANS]
    return opts


def _backends_to_buy_from(desired: DesiredState) -> tuple[str, ...]:
    """Returns the backends that at least one cloud fleet allows."""
    allowed = [fleet.filters.backends for fleet in desired.cloud_fleets]
    backends = (account.backend for account in desired.accounts)
    return tuple(name for name in backends if any(names is None or name in names for names in allowed))


class _RouteResolver:
    """Resolves logins, importing the SSH code only for a stack that has any."""

    def __init__(self, keyring: Keyring) -> None:
        self._keyring = keyring
        self._logins: Any = None
        self.diagnostics: dict[str, None] = {}  # an ordered set

    def __call__(self, login: Login) -> Route:
        from gpufleet.hosts.ssh.logins import Logins

        self._logins = self._logins or Logins()
        try:
            route: Route = self._logins.route(login)
        except GpufleetError as error:
            self.diagnostics[str(error)] = None
            return offline_route(login)
        self._keyring.update(self._logins.keyring)
        return route


async def _with_networks(
    account: Account, root: pulumi.Resource, name: str, sources: set[pulumi.Resource]
) -> Account:
    """Returns the account with its networks where they are known, and registers a managed one."""
    if not account.managed_network:
        return replace(account, networks=None) if holds_unknown(repr(account.networks)) else account
    network = _managed_network(account, root, name)
    sources.add(network)
    by_region = await resolve(network.networks, sources)
    if holds_unknown(by_region):
        return account
    networks = {region: Network(**{k: tuple(v) for k, v in ids.items()}) for region, ids in by_region.items()}
    return replace(account, networks=networks)


def _managed_network(account: Account, root: pulumi.Resource, name: str) -> Any:
    """Registers the account's managed network, and returns its component."""
    if not account.regions:
        raise GpufleetError(
            f"backends.{account.backend}: a managed network is made in each region, so list `regions`."
        )
    try:
        module = importlib.import_module(f"pulumi_gpufleet.networks.{account.backend}")
    except ImportError as error:
        raise GpufleetError(
            f"backends.{account.backend}.network: managed needs {error.name}. "
            f"Install it with: pip install 'pulumi-gpufleet[{account.backend}]'"
        ) from error
    # A range that a preview does not know yet is no address, which the cloud's plugin would refuse.
    ranges = account.ssh_cidrs and tuple(cidr for cidr in account.ssh_cidrs if not holds_unknown(cidr))
    account = replace(account, ssh_cidrs=ranges)
    return module.managed(f"{name}-{account.backend}", account, pulumi.ResourceOptions(parent=root))
