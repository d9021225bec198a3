"""The top level of the configuration, and the checked whole."""

import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, Literal

from gpufleet.spec import parsers
from gpufleet.spec.archive import Archive, ArchiveSpec
from gpufleet.spec.backends import BackendSpec
from gpufleet.spec.base import Section, key
from gpufleet.spec.diagnostics import join_path
from gpufleet.spec.fleets import FleetSpec
from gpufleet.spec.jobs import ImageOrOff, JobSpec
from gpufleet.spec.login import Login
from gpufleet.spec.parsers import MANY, OR_ONE, LocalPath, choice, form
from gpufleet.spec.ssh import Credentials, JumpSpec, SshConfig, bare_host_key
from gpufleet.spec.unknown import UNKNOWN, is_unknown
from gpufleet.spec.variables import Secrets, substitute
from gpufleet.spec.volumes import VolumeSpec


def _timeout(value: Any) -> int:
    if not (seconds := parsers.duration(value)):
        raise ValueError("leaves no time. Write at least 1s.")
    return seconds


def _known_path(value: Any) -> str:
    if is_unknown(value):
        raise ValueError("is not known yet.")
    return parsers.local_path(value)


Outputs = Literal["full", "summary"]
_Timeout = Annotated[int, form(_timeout, parsers.NUMERIC)]
_KnownPath = Annotated[LocalPath, form(_known_path)]
_Budget = Annotated[float, form(lambda value: parsers.price(value, allow_zero=True), parsers.NUMERIC)]


class TimeoutsSpec(Section):
    """The value of `timeouts`."""

    connect: _Timeout = key("For each SSH hop.", 20, "20s")
    boot: _Timeout = key("For a new node to become reachable. A metal type gets 20 minutes more.", 600, "10m")
    startup: _Timeout = key("For a node's [startup script](startup.md).", 1200, "20m")
    unreachable: _Timeout = key("Before a cloud node that doesn't answer may be replaced.", 1200, "20m")
    terminate: _Timeout = key("For retrying a terminate that fails.", 900, "15m")
    detach: _Timeout = key("For a volume to detach.", 300, "5m")


class StackKeys(Section):
    """The top-level keys.

    The entries of the four maps are checked one by one, so that an error in one hides none in another.
    """

    backends: dict[Any, Any] | None = key(
        "The clouds to buy from. Credentials come from each cloud's usual variables and files."
    )
    fleets: dict[Any, Any] | None = key("Fleets, by name.")
    volumes: dict[Any, Any] | None = key("Volumes, by name.")
    jobs: dict[Any, Any] | None = key("Jobs, by name.")
    include: Annotated[tuple[_KnownPath, ...], OR_ONE, MANY] = key(
        "dstack's files of fleets, volumes, tasks and dev environments.", ()
    )
    default_image: ImageOrOff = key(
        "The image of the jobs that name none, or `dstack` for what dstack gives them. "
        "See [Images](images.md).",
        written="`off`, so they are processes",
    )
    secrets: Secrets | None = key("Values for `${{ secrets.NAME }}`, by name.")
    budget: _Budget | None = key("A cap for the whole stack, in dollars an hour.")
    catalog: _KnownPath | None = key(
        "A folder of gpuhunt CSV files.", written="gpuhunt's own, cached on disk"
    )
    timeouts: TimeoutsSpec | None = key("How long to wait for hosts and clouds.")
    archive: Archive | None = key(
        "Where runs are kept once their nodes are gone: a folder, a bucket or `off`. Or a map with that as "
        "`location`, and `max_run_size` and `keep_for`. See [the archive](archive.md).",
        written="a folder in your state directory",
    )
    outputs: Annotated[Outputs, choice("full", "summary")] = key(
        "`full` lists every node and job in the stack's outputs. `summary` gives totals and counts.", "full"
    )


@dataclass(frozen=True)
class Origin:
    """Where an entry was written."""

    where: str  # its key path, or its file's name and ": "
    folder: Path

    @property
    def is_file(self) -> bool:
        """Returns whether the entry is a dstack file. One that is checked by itself has no `where`."""
        return not self.where or self.where.endswith(": ")

    def key(self, path: str) -> str:
        """Returns the full path of one of the entry's keys."""
        return join_path(self.where, path)

    def path(self, written: str) -> Path:
        """Returns the absolute form of a file's path that the entry gives."""
        return Path(os.path.normpath(self.folder / os.path.expanduser(written)))


@dataclass(frozen=True)
class StackSpec:
    """A whole checked configuration. Its maps are sorted by name, and hold the included entries too."""

    base_dir: Path
    backends: dict[str, BackendSpec] = field(default_factory=dict, repr=False)
    fleets: dict[str, FleetSpec] = field(default_factory=dict, repr=False)
    volumes: dict[str, VolumeSpec] = field(default_factory=dict)
    jobs: dict[str, JobSpec] = field(default_factory=dict, repr=False)
    secrets: dict[str, str] = field(default_factory=dict, repr=False)
    budget: float | None = None
    catalog: Path | None = None
    timeouts: TimeoutsSpec = field(default_factory=TimeoutsSpec)
    archive: ArchiveSpec = field(default_factory=ArchiveSpec)
    outputs: Outputs = "full"
    default_image: str | None = None  # as written; the jobs have it already
    origins: dict[tuple[str, str], Origin] = field(default_factory=dict, repr=False)  # by ("jobs", name)
    unknown_keys: dict[str, tuple[str, ...]] = field(default_factory=dict)  # of each backend, in a preview
    warnings: list[str] = field(default_factory=list)

    def secret(self, name: str) -> str:
        """Returns a secret's value, or UNKNOWN.

        Every reference was checked, so a secret is missing only while the whole map is unknown.
        """
        return self.secrets.get(name, UNKNOWN)

    def host_logins(self, fleet: str) -> Iterator[Login]:
        """Yields a login for each of an SSH fleet's hosts, in order, with what it inherits."""
        origin, config = self.origins["fleets", fleet], self.fleets[fleet].ssh_config
        if config is None:
            return
        shared = self._jump(origin, "ssh_config.proxy_jump", config.proxy_jump)
        for index, host in enumerate(config.hosts):
            path = f"ssh_config.hosts[{index}]"
            own = self._jump(origin, f"{path}.proxy_jump", host.proxy_jump)
            yield self._login(origin, path, host, config, own or shared)

    def backend_jump(self, backend: str) -> Login | None:
        return self._jump(self.origins["backends", backend], "proxy_jump", self.backends[backend].proxy_jump)

    def _jump(self, origin: Origin, path: str, jump: JumpSpec | None) -> Login | None:
        return self._login(origin, path, jump) if jump else None

    def _login(
        self,
        origin: Origin,
        path: str,
        host: JumpSpec,
        fleet: SshConfig | None = None,
        jump: Login | None = None,
    ) -> Login:
        inherited: Credentials = fleet or host
        keys = host if host.identity_file or host.ssh_key else inherited
        host_key = self._with_secrets(host.host_key)
        return Login(
            where=origin.key(path),
            hostname=host.hostname,
            user=host.user or inherited.user,
            port=host.port or inherited.port,
            identity_file=origin.path(keys.identity_file) if keys.identity_file else None,
            ssh_key=self._with_secrets(keys.ssh_key),
            host_key=bare_host_key(host_key) if host_key else None,
            jump=jump,
        )

    def _with_secrets(self, template: str | None) -> str | None:
        return template and substitute(template, lambda _, name: self.secret(name))
