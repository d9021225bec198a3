"""From a component's arguments to the checked records that its resources take."""

import hmac
import importlib
import os
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import pulumi

from gpufleet.convert import FleetEnv, desired_state_of, fleet_envs, offline_route, programs_of
from gpufleet.errors import GpufleetError
from gpufleet.model.access import Keyring, Route, stack_key
from gpufleet.model.cloud import STACK_TAG, Account, Network
from gpufleet.model.desired import DesiredState
from gpufleet.model.tasks import Program
from gpufleet.resources.claim import Claim, ClaimArgs, StackIdentity
from gpufleet.resources.support.base import unpack
from gpufleet.spec import Login, SpecError, parse_stack
from gpufleet.spec.unknown import holds_unknown
from pulumi_gpufleet.project import stack_label
from pulumi_gpufleet.wiring.registration import resolved, under


@dataclass(frozen=True)
class Setup:
    root: pulumi.ComponentResource
    name: str
    claim: Claim
    owner: str
    wants: DesiredState
    catalog: Path | None
    keyring: Keyring
    programs: dict[str, Program]
    files: dict[str, str]  # a digest of each job's uploads
    envs: dict[str, FleetEnv]
    sources: tuple[pulumi.Resource, ...]  # that the configuration came from

    @property
    def env_fingerprints(self) -> dict[str, str]:
        return {fleet: env.fingerprint for fleet, env in self.envs.items() if env.fingerprint}

    def child(self, name: str) -> str:
        return f"{self.name}-{name}"


def stack_tag() -> dict[str, str]:
    return {STACK_TAG: stack_label(pulumi.get_project(), pulumi.get_stack())}


async def set_up(
    root: pulumi.ComponentResource, name: str, config: Mapping[str, Any], base_dir: Path, *, buys: bool = True
) -> Setup:
    """All faults in the configuration are found here, before any resource is touched."""
    sources: set[pulumi.Resource] = set()
    spec = parse_stack(await resolved({k: v for k, v in config.items() if v is not None}, sources), base_dir)
    for warning in spec.warnings:
        pulumi.log.warn(warning, root)
    keyring: Keyring = {}
    routes = _Routes(keyring)
    wants = desired_state_of(spec, routes)
    if routes.faults:
        raise SpecError(list(routes.faults))
    programs, envs = programs_of(spec, os.environ, Path.cwd()), fleet_envs(spec, os.environ)
    files = {job: _digest(job, program) for job, program in programs.items() if program.uploads}

    args = ClaimArgs(buys and bool(wants.cloud_fleets), pulumi.runtime.is_dry_run(), _sellers(wants))
    claim = Claim(name, args, under(root), payload="")
    identity = unpack(await claim.payload.future() or "", StackIdentity)
    if identity.private_key:
        keyring[stack_key(identity.owner)] = identity.private_key
    if buys:
        wants = replace(
            wants, accounts=tuple([await _networked(a, root, name, sources) for a in wants.accounts])
        )

    def keyed(fingerprint: str) -> str:
        return (
            fingerprint and hmac.new(identity.salt.encode(), fingerprint.encode(), "sha256").hexdigest()[:24]
        )

    return Setup(
        root=root,
        name=name,
        claim=claim,
        owner=identity.owner,
        wants=replace(
            wants, jobs=tuple(replace(job, fingerprint=keyed(job.fingerprint)) for job in wants.jobs)
        ),
        catalog=spec.catalog,
        keyring=keyring,
        programs=programs,
        files=files,
        envs={fleet: replace(env, fingerprint=keyed(env.fingerprint)) for fleet, env in envs.items()},
        sources=tuple(sources),
    )


def _sellers(wants: DesiredState) -> tuple[str, ...]:
    allowed = [fleet.filters.backends for fleet in wants.cloud_fleets]
    backends = (account.backend for account in wants.accounts)
    return tuple(name for name in backends if any(names is None or name in names for names in allowed))


class _Routes:
    """Resolves logins, importing the SSH code only for a stack that has any."""

    def __init__(self, keyring: Keyring) -> None:
        self._keyring = keyring
        self._logins: Any = None
        self.faults: dict[str, None] = {}

    def __call__(self, login: Login) -> Route:
        from gpufleet.hosts.ssh.logins import Logins

        self._logins = self._logins or Logins()
        try:
            route: Route = self._logins.route(login)
        except GpufleetError as error:
            self.faults[str(error)] = None
            return offline_route(login)
        self._keyring.update(self._logins.keyring)
        return route


def _digest(job: str, program: Program) -> str:
    from gpufleet.hosts.uploads import digest

    try:
        return digest([upload for upload in program.uploads if not holds_unknown(upload.local_path)])
    except GpufleetError as error:
        raise GpufleetError(f"jobs.{job}: {error}") from error


async def _networked(
    account: Account, root: pulumi.Resource, name: str, sources: set[pulumi.Resource]
) -> Account:
    if not account.managed_network:
        return replace(account, networks=None) if holds_unknown(repr(account.networks)) else account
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
    network = module.managed(f"{name}-{account.backend}", account, pulumi.ResourceOptions(parent=root))
    sources.add(network)
    by_region = await resolved(network.networks, sources)
    if holds_unknown(by_region):
        return account
    networks = {region: Network(**{k: tuple(v) for k, v in ids.items()}) for region, ids in by_region.items()}
    return replace(account, networks=networks)
