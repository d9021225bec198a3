"""Converts a stack's configuration to the desired state that the planners read."""

import os
import posixpath
from collections.abc import Callable, Mapping
from dataclasses import replace

from gpufleet.convert.containers import container_digest, default_container, digest_of_container, why_vm_only
from gpufleet.convert.fingerprints import job_fingerprint, job_parts, key_digests, parts_as_named
from gpufleet.convert.members import members_of
from gpufleet.convert.references import Resolver
from gpufleet.convert.requirements import filters_of, job_requirements, requirements_of, retry_of
from gpufleet.model.access import Hop, Route
from gpufleet.model.backends import capabilities
from gpufleet.model.cloud import Account, Network
from gpufleet.model.desired import (
    ArchiveSettings,
    CloudFleet,
    DesiredState,
    DevSettings,
    HostFleet,
    Job,
    OwnHost,
    Timeouts,
    Volume,
    VolumeUse,
)
from gpufleet.model.requirements import Requirements
from gpufleet.model.workloads import sells_containers
from gpufleet.spec.archive import OFF
from gpufleet.spec.backends import node_identities
from gpufleet.spec.diagnostics import ANY_REGION
from gpufleet.spec.fleets import FleetSpec
from gpufleet.spec.job_parts import MountSpec, name_for_rank
from gpufleet.spec.jobs import JobSpec
from gpufleet.spec.login import Login
from gpufleet.spec.stack import StackSpec
from gpufleet.spec.unknown import is_unknown
from gpufleet.spec.volumes import VolumeSpec

RouteResolver = Callable[[Login], Route]


def offline_route(login: Login) -> Route:
    """Returns a route without looking up any alias or key. It is good for planning but not for connecting."""

    def hop(to: Login) -> Hop:
        return Hop(to.hostname, to.user or "", to.port or 22, host_key=to.host_key)

    return Route(hop(login), hop(login.jump) if login.jump else None)


def desired_state_of(
    spec: StackSpec, routes: RouteResolver = offline_route, environ: Mapping[str, str] | None = None
) -> DesiredState:
    """Returns the stack's desired state. `routes` resolves the login of each SSH host and jump host.

    With an `environ`, fingerprints cover the variables that `image` and `revision` refer to, and SpecError
    is raised for those that it lacks.
    """
    jobs = spec.jobs
    if environ is not None:
        resolver = Resolver(spec, environ)
        jobs = {name: resolver.job(name) for name in spec.jobs}
        resolver.finish()
    idle = default_container(spec, environ or {}) if any(map(sells_containers, spec.backends)) else None
    return DesiredState(
        accounts=tuple(_account(spec, name, routes) for name in spec.backends),
        cloud_fleets=tuple(
            _cloud_fleet(name, fleet) for name, fleet in spec.fleets.items() if fleet.in_cloud
        ),
        host_fleets=tuple(
            _host_fleet(spec, name, routes) for name, fleet in spec.fleets.items() if not fleet.in_cloud
        ),
        volumes=tuple(_volume(name, volume) for name, volume in spec.volumes.items()),
        jobs=tuple(
            member for name, job in jobs.items() for member in members_of(_job(spec, name, job), job.matrix)
        ),
        budget=spec.budget,
        timeouts=Timeouts(**dict(spec.timeouts)),
        archive=_archive(spec),
        default_container=digest_of_container(idle) if idle else "",
    )


def _archive(spec: StackSpec) -> ArchiveSettings | None:
    """Returns the archive's settings. A relative folder stays relative, so every checkout stores the same."""
    location = spec.archive.location
    if location == OFF:
        return None
    if location and not (location.startswith(("/", "~")) or "://" in location or is_unknown(location)):
        location = os.path.relpath(spec.base_dir / location)
    return ArchiveSettings(location, spec.archive.max_run_size, spec.archive.keep_for)


def _account(spec: StackSpec, name: str, routes: RouteResolver) -> Account:
    backend, jump = spec.backends[name], spec.backend_jump(name)
    regions = backend.allowed_regions
    network = backend.network or ("default" if capabilities(name).default_network else "managed")
    networks = None
    if isinstance(backend.network, dict):
        by_region = {
            regions[0] if regions and region == ANY_REGION else region: Network(**dict(ids))
            for region, ids in sorted(backend.network.items())
        }
        networks = {region: ids for region, ids in by_region.items() if region != ANY_REGION}
    return Account(
        backend=name,
        regions=regions,
        options=backend.options,
        images=dict(sorted((backend.image or {}).items())),
        user=backend.user,
        networks=networks,
        managed_network=network == "managed",
        tags=backend.tags or {},
        public_ips=backend.public_ips,
        jump=routes(jump).as_jump if jump else None,
        node_identity=node_identities(backend).get(name, ""),
        ssh_cidrs=backend.ssh_cidrs,
        kms_keys=dict(sorted((backend.kms_key or {}).items())),
        startup_script=backend.startup_script or "",
        prices=tuple(entry.rule for entry in backend.prices or ()),
        unknown_keys=spec.unknown_keys.get(name, ()),
    )


def _cloud_fleet(name: str, fleet: FleetSpec) -> CloudFleet:
    return CloudFleet(
        name=name,
        min=fleet.nodes.min,
        target=fleet.nodes.target,
        target_given=fleet.nodes.target_given,
        max=fleet.nodes.max,
        requirements=requirements_of(fleet.resources) if fleet.resources else Requirements(),
        filters=replace(filters_of(fleet), spot_policy=fleet.spot_policy or "on-demand"),
        blocks=fleet.blocks,
        cluster=fleet.placement == "cluster",
        shim=fleet.shim,
        idle_duration=fleet.idle_duration,
        retry=retry_of(fleet),
        tags=fleet.tags or {},
        max_offers=fleet.max_offers,
        on_drift=fleet.on_drift,
        renamed_from=fleet.renamed_from,
        node_identities=node_identities(fleet),
        images=dict(sorted((fleet.image or {}).items())),
        startup_script=fleet.startup_script,
    )


def _host_fleet(spec: StackSpec, name: str, routes: RouteResolver) -> HostFleet:
    fleet = spec.fleets[name]
    cluster = fleet.placement == "cluster"
    if fleet.ssh_config is None:
        return HostFleet(name, (OwnHost(Route(), fleet.blocks),), cluster, renamed_from=fleet.renamed_from)
    hosts = tuple(
        OwnHost(routes(login), host.blocks or fleet.blocks, host.internal_ip)
        for host, login in zip(fleet.ssh_config.hosts, spec.host_logins(name), strict=True)
    )
    return HostFleet(name, hosts, cluster, fleet.ssh_config.network, fleet.renamed_from)


def _volume(name: str, volume: VolumeSpec) -> Volume:
    return Volume(
        name=name,
        backend=volume.backend,
        region=volume.region,
        zone=volume.availability_zone,
        size_gb=volume.size // 1024 if volume.size and not volume.volume_id else None,
        volume_id=volume.volume_id,
        type=volume.type,
        iops=volume.iops,
        multi_attach=volume.multi_attach,
        encrypted=volume.encrypted,
        retain=volume.retain,
        force_detach=volume.force_detach,
        tags=volume.tags or {},
    )


def _job(spec: StackSpec, name: str, job: JobSpec) -> Job:
    """Returns the record of `job`, which is the stack's job of that name with any references expanded."""
    written, origin = spec.jobs[name], spec.origins["jobs", name]
    requirements = job_requirements(job)
    parts = job_parts(job, spec, origin, requirements)
    fingerprint = job_fingerprint(parts)
    unexpanded = parts if job is written else job_parts(written, spec, origin, requirements)
    literal = job_fingerprint(parts_as_named(unexpanded, name, job.renamed_from or name))
    has_containers = any(map(sells_containers, spec.backends))
    return Job(
        name=name,
        requirements=requirements,
        filters=filters_of(job),
        nodes=job.nodes,
        priority=job.priority,
        fleets=None if job.fleets is None else tuple(dict.fromkeys(fleet.name for fleet in job.fleets)),
        instances=tuple(node for instance in job.instances or () if (node := instance.node)) or None,
        reuse_only=job.creation_policy == "reuse",
        container=job.image is not None,
        # Runs remember their volumes by position, and reordering mounts restarts nothing.
        volumes=tuple(
            _volume_use(mount, job.nodes) for mount in sorted(job.volumes, key=lambda m: m.path) if mount.name
        ),
        retry=retry_of(job),
        stop_criteria=job.stop_criteria,
        startup_order=job.startup_order,
        host_ports=_host_ports(job),
        fingerprint=fingerprint,
        renamed_from=job.renamed_from,
        key_digests=key_digests(parts_as_named(parts, name, "")),
        literal_fingerprint="" if literal == fingerprint else literal,
        after=tuple(dict.fromkeys(job.after or ())),
        restart_always=job.restart == "always",
        dev_environment=_dev_settings(job) if job.is_dev_environment else None,
        container_digest=container_digest(job) if has_containers else "",
        vm_only=why_vm_only(job) if has_containers else "",
    )


def _dev_settings(job: JobSpec) -> DevSettings:
    limits = job.inactivity_duration, job.max_duration, job.utilization_policy
    repo = next((each.path for each in job.repos if each.path and not each.path.startswith("~")), ".")
    folder = posixpath.normpath(posixpath.join(job.working_dir or "", repo))
    return DevSettings(
        job.ide, folder if posixpath.isabs(folder) else "", any(limit is not None for limit in limits)
    )


def _host_ports(job: JobSpec) -> tuple[int, ...]:
    """Returns the host's ports that a job is sure to take. A process listens on the host itself."""
    ports = (port.local_port if job.image else port.container_port for port in job.ports)
    return tuple(sorted({port for port in ports if port}))


def _volume_use(mount: MountSpec, nodes: int) -> VolumeUse:
    by_rank = tuple(tuple(name_for_rank(name, rank) for name in mount.name or ()) for rank in range(nodes))
    return VolumeUse(mount.path, by_rank, mount.read_only)
