"""Checks the rules that span entries."""

from collections.abc import Container, Iterator, Mapping
from dataclasses import dataclass
from functools import lru_cache

from gpufleet.model.backends import CLOUDS, capabilities, region_name
from gpufleet.spec.cloud_abilities import rents_vms
from gpufleet.spec.diagnostics import ANY_REGION, Diagnostic, format_value, suggest
from gpufleet.spec.job_parts import name_for_rank
from gpufleet.spec.jobs import JobSpec
from gpufleet.spec.login import Login
from gpufleet.spec.matrix import MAX_STACK_MEMBERS, member_count
from gpufleet.spec.ssh import Credentials, JumpSpec, bare_host_key
from gpufleet.spec.stack import Origin, StackSpec
from gpufleet.spec.tags import refused_tags, too_many_tags
from gpufleet.spec.unknown import is_unknown
from gpufleet.spec.variables import references, secret_command, substitute


@dataclass(frozen=True)
class DeclaredNames:
    """The names in each top-level map, invalid entries included. A map that could not be read has no item."""

    names: Mapping[str, frozenset[str]]

    def check(self, section: str, name: str, path: str, *, fatal: bool = True) -> Iterator[Diagnostic]:
        """Yields a diagnostic at `path` if `section` is known not to have `name`."""
        known = self.names.get(section)
        if known is not None and name not in known and not is_unknown(name):
            yield Diagnostic(path, _not_declared(section, name, known), fatal)


@lru_cache(maxsize=256)
def _not_declared(section: str, name: str, known: frozenset[str]) -> str:
    advice = f"Declare it under gpufleet:{section}."
    if section == "secrets":
        advice = f"Run: {secret_command(name)}"
    near = [other for other in known if other.lower() == name.lower()]
    hint = f"Did you mean {near[0]}?" if near else suggest(name, known, advice)
    return f"{format_value(name)} is not one of the stack's {section}. {hint}"


def cross_check(
    spec: StackSpec, declared: DeclaredNames, cloud_fleets: Container[str]
) -> Iterator[Diagnostic]:
    """Yields a diagnostic for each wrong reference to a backend, region, fleet, volume, job or secret."""
    for name in spec.fleets:
        if name in cloud_fleets:
            yield from _check_fleet_backends(spec, name, declared)
            yield from _check_fleet_image(spec, name)
    yield from _check_tags(spec)
    for name, volume in spec.volumes.items():
        origin, backend = spec.origins["volumes", name], spec.backends.get(volume.backend)
        yield from declared.check("backends", volume.backend, origin.key("backend"))
        # `kms_key` was checked to serve the regions that `network` names, and may have no key for others.
        regions = backend and (backend.allowed_regions if backend.kms_key else backend.regions)
        if regions and volume.region not in regions and not is_unknown(volume.region):
            text = f"{format_value(volume.region)} is not in backends.{volume.backend}.regions. Add it there."
            yield Diagnostic(origin.key("region"), text)
        if backend and backend.kms_key and not (volume.encrypted or volume.volume_id):
            text = f"false can't be used with backends.{volume.backend}.kms_key. Remove one of the two."
            yield Diagnostic(origin.key("encrypted"), text)
    for name, job in spec.jobs.items():
        yield from _check_job_names(job, spec.origins["jobs", name], declared)
        yield from _check_volume_sizes(spec, name)
    for path, template in _templates(spec):
        for space, name in references(template):
            if space == "secrets":
                yield from declared.check("secrets", name, path)
    yield from _check_secret_host_keys(spec)


def _check_fleet_backends(spec: StackSpec, name: str, declared: DeclaredNames) -> Iterator[Diagnostic]:
    origin, wanted = spec.origins["fleets", name], spec.fleets[name].supported_backends
    configured = declared.names.get("backends")
    if configured is None:
        return
    if spec.fleets[name].backends is None and not configured:
        advice = "Add one, such as gpufleet:backends: {aws: {regions: [us-east-1]}}."
        yield Diagnostic(origin.where, f"is a cloud fleet, but the stack has no backends. {advice}")
    for backend in wanted or ():
        yield from declared.check(
            "backends", backend, origin.key("backends"), fatal=configured.isdisjoint(wanted or ())
        )


def _backends_of(spec: StackSpec, fleet: str) -> list[str]:
    wanted = spec.fleets[fleet].supported_backends
    return [name for name in spec.backends if wanted is None or name in wanted]


def _check_fleet_image(spec: StackSpec, name: str) -> Iterator[Diagnostic]:
    images, path = spec.fleets[name].image or {}, spec.origins["fleets", name].key("image")
    backends = [backend for backend in _backends_of(spec, name) if rents_vms(capabilities(backend))]
    if ANY_REGION in images and len(others := [backend for backend in backends if backend not in images]) > 1:
        yield Diagnostic(
            path,
            f"{format_value(images[ANY_REGION])} can't be an image of {' and '.join(others)} at once. "
            f"Write a map such as {{{others[0]}: IMAGE}}, or give the fleet one of them in backends.",
        )
    regions = [spec.backends[backend].allowed_regions for backend in backends]
    if all(regions) and backends == _backends_of(spec, name):
        places = [*backends, *(region for listed in regions for region in listed or ())]
        used = {place for place in images for name in backends if region_name(name, place) in places}
        for place in sorted(images.keys() - {ANY_REGION, *places, *used}):
            text = f"is no backend or region of the fleet, so it is unused. {suggest(place, places)}"
            yield Diagnostic(f"{path}.{place}", text, fatal=False)


def _check_tags(spec: StackSpec) -> Iterator[Diagnostic]:
    tagged = [
        *(("backends", name, entry.tags, [name]) for name, entry in spec.backends.items()),
        *(("fleets", name, entry.tags, _backends_of(spec, name)) for name, entry in spec.fleets.items()),
        *(("volumes", name, entry.tags, [entry.backend]) for name, entry in spec.volumes.items()),
    ]
    for section, name, tags, backends in tagged:
        path = spec.origins[section, name].key("tags")
        yield from (diagnostic.under(path) for diagnostic in refused_tags(tags or {}, backends))
        for backend in (each for each in backends if each in spec.backends):
            shared = spec.backends[backend].tags if section != "backends" else None
            yield from (each.under(path) for each in too_many_tags(tags or {}, backend, shared or {}))


def _check_job_names(job: JobSpec, origin: Origin, declared: DeclaredNames) -> Iterator[Diagnostic]:
    for name in dict.fromkeys(job.after or ()):
        yield from declared.check("jobs", name, origin.key("after"))
    for index, fleet in enumerate(job.fleets or ()):
        yield from declared.check("fleets", fleet.name, origin.key(f"fleets[{index}]"))
    for index, instance in enumerate(job.instances or ()):
        if instance.fleet:
            yield from declared.check("fleets", instance.fleet.name, origin.key(f"instances[{index}].fleet"))
    for index, mount in enumerate(job.volumes):
        for template in mount.name or ():
            ranks = range(job.nodes if "$" in template else 1)
            for rank in ranks:
                path = origin.key(f"volumes[{index}]")
                if diagnostics := list(declared.check("volumes", name_for_rank(template, rank), path)):
                    yield from diagnostics
                    break


def _check_volume_sizes(spec: StackSpec, job: str) -> Iterator[Diagnostic]:
    """Yields a diagnostic for two volumes that the job's first node would have, and could not tell apart."""
    first: dict[tuple[str, int], str] = {}
    for mount in spec.jobs[job].volumes:
        name = name_for_rank(mount.name[0], 0) if mount.name and len(mount.name) == 1 else ""
        volume = spec.volumes.get(name)
        if not (volume and volume.size and volume.backend in CLOUDS):
            continue
        gb = volume.size // 1024
        other = first.setdefault((volume.backend, gb), name)
        if other != name and capabilities(volume.backend).volume_rule.known_by_size:
            yield Diagnostic(
                spec.origins["jobs", job].key("volumes"),
                f"{other} and {name} both have {gb}GB, and a node on {volume.backend} can tell its volumes "
                f"apart only by size. Make one {gb + 1}GB.",
            )


def credentials(spec: StackSpec) -> Iterator[tuple[Origin, str, Credentials]]:
    """Yields every section that can name an SSH key, with its origin and key path."""
    for name, backend in spec.backends.items():
        if backend.proxy_jump:
            origin = spec.origins["backends", name]
            yield origin, origin.key("proxy_jump"), backend.proxy_jump
    for name, fleet in spec.fleets.items():
        origin = spec.origins["fleets", name]
        for path, login in fleet.ssh_config.logins() if fleet.ssh_config else ():
            yield origin, origin.key(f"ssh_config.{path}".rstrip(".")), login


def _templates(spec: StackSpec) -> Iterator[tuple[str, str]]:
    """Yields the key path and text of every value that may refer to a secret."""
    for _, path, login in credentials(spec):
        if login.ssh_key:
            yield f"{path}.ssh_key", login.ssh_key
        if isinstance(login, JumpSpec) and login.host_key:
            yield f"{path}.host_key", login.host_key
    for section, entries in (("fleets", spec.fleets), ("jobs", spec.jobs)):
        for name, entry in entries.items():
            origin = spec.origins[section, name]
            for variable, value in (entry.env or {}).items():
                yield origin.key(f"env.{variable}"), value
            for index, repo in enumerate(entry.repos if isinstance(entry, JobSpec) else ()):
                yield origin.key(f"repos[{index}].url"), repo.url or ""
            if isinstance(entry, JobSpec) and entry.registry_auth:
                yield origin.key("registry_auth.username"), entry.registry_auth.username
                yield origin.key("registry_auth.password"), entry.registry_auth.password


def _check_secret_host_keys(spec: StackSpec) -> Iterator[Diagnostic]:
    """Yields a diagnostic for each `host_key` whose secret is not a public key.

    Left unchecked, a wrong one would quietly turn into trust at first contact.
    """
    for _, path, login in credentials(spec):
        if isinstance(login, JumpSpec) and login.host_key:
            line = substitute(login.host_key, lambda _, name: spec.secret(name))
            if not is_unknown(line) and not bare_host_key(line):
                yield Diagnostic(
                    f"{path}.host_key", "its secret is not a public key. Set it to: ssh-ed25519 AAAA..."
                )


def check_renames(spec: StackSpec) -> Iterator[Diagnostic]:
    """Yields a diagnostic for each `renamed_from` that does not name one entry's former name."""
    for section, entries in (("fleets", spec.fleets), ("jobs", spec.jobs)):
        heirs: dict[str, Origin] = {}
        for name, entry in entries.items():
            if (old := entry.renamed_from) is None:
                continue
            origin = spec.origins[section, name]
            if old == name:
                text = "is its present name. Write the name that it had before, or remove the key."
            elif declared := spec.origins.get((section, old)):
                text = f"is still declared at {declared.where.rstrip(': ')}. Remove that entry, or this key."
            elif (first := heirs.setdefault(old, origin)) is not origin:
                text = f"is also given at {first.key('renamed_from')}. Only one can take its place: keep one."
            else:
                continue
            yield Diagnostic(origin.key("renamed_from"), f"{format_value(old)} {text}")


def check_member_count(spec: StackSpec) -> Iterator[Diagnostic]:
    """Yields a diagnostic, at the largest matrix, if all of them together have too many members."""
    counts = {name: member_count(job.matrix) for name, job in spec.jobs.items() if job.matrix}
    if (total := sum(counts.values())) > MAX_STACK_MEMBERS:
        largest = max(counts, key=counts.__getitem__)
        yield Diagnostic(
            spec.origins["jobs", largest].key("matrix"),
            f"has {counts[largest]:,} of the stack's {total:,} members, and a stack may have "
            f"{MAX_STACK_MEMBERS:,}. Remove a matrix that is done, or move one to another stack.",
        )


def _address(login: Login) -> str:
    own = f"{login.hostname.lower()}:{login.port or 22}"
    return f"{own} via {_address(login.jump)}" if login.jump else own


def check_repeated_hosts(spec: StackSpec, with_unknowns: Container[str] = ()) -> Iterator[Diagnostic]:
    """Yields a diagnostic for each host that is listed again.

    Hosts of the `with_unknowns` fleets are skipped, since they may yet differ by a port that is not known.
    """
    first_seen: dict[str, str] = {}
    for name, fleet in spec.fleets.items():
        addresses = [
            (_address(login), login.where) for login in spec.host_logins(name) if name not in with_unknowns
        ]
        if fleet.local:
            addresses.append(("this machine", spec.origins["fleets", name].key("local")))
        for address, where in addresses:
            if (first := first_seen.setdefault(address, where)) != where and not is_unknown(address):
                yield Diagnostic(
                    where, f"{address} is already at {first}. A host belongs to one fleet, once: remove one."
                )
