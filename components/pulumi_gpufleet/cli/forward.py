"""`gpufleet forward` makes a job's port reachable on this machine."""

import re
import socket
from contextlib import closing, suppress
from threading import Lock, Thread
from typing import Annotated

import typer

from gpufleet.errors import GpufleetError
from gpufleet.hosts.errors import HostError
from gpufleet.hosts.shim_client import ShimClient
from gpufleet.hosts.transport import CHUNK_BYTES, Transport, Tunnel
from gpufleet.model.members import base_name
from gpufleet.model.tasks import HostReport
from pulumi_gpufleet.cli.support import destinations
from pulumi_gpufleet.cli.support.options import JobName, ProjectFolder, RankNumber, StackName
from pulumi_gpufleet.cli.support.terminal import warn

LOOPBACK = "127.0.0.1"


def command(
    job: JobName,
    ports: Annotated[str, typer.Argument(metavar="PORT|LOCAL:REMOTE", show_default=False)],
    rank: RankNumber = 0,
    stack: StackName = None,
    cwd: ProjectFolder = None,
) -> None:
    """Make a job's port reachable on this machine's loopback address, until Ctrl-C.

    REMOTE is the port that the job's program listens on. A LOCAL of 0 takes any free port.

    Example: gpufleet forward notebook 9000:8888
    """
    local, remote = _parse_ports(ports)
    destination = destinations.find_running_job(destinations.load_deployed(stack, cwd), job, rank)
    with closing(_Connection(destination)) as connection:
        published = _host_port(destination, ShimClient(connection.transport).observe(), remote)
        if destination.route.target is None and local == published:
            print(f"Port {remote} of {job} is at {LOOPBACK}:{local} already: it runs on this machine.")
            return
        with _listen(local, remote) as listener:
            address = f"{LOOPBACK}:{listener.getsockname()[1]}"
            print(f"Forwarding {address} to port {remote} of {job}. Stop with Ctrl-C.", flush=True)
            while True:
                Thread(target=_serve, args=(listener.accept()[0], connection, published), daemon=True).start()


def _parse_ports(text: str) -> tuple[int, int]:
    """Returns the local and the remote port."""
    found = re.fullmatch(r"(?:([0-9]{1,5}):)?([0-9]{1,5})", text.strip())
    if not found or int(found[1] or 0) > 65535 or not 0 < int(found[2]) <= 65535:
        raise typer.BadParameter(f"{text!r} is not a port. Write 8888 or 9000:8888.", param_hint="PORT")
    return int(found[1] or found[2]), int(found[2])


def _host_port(destination: destinations.Destination, report: HostReport, port: int) -> int:
    """Returns the host's port that leads to the job's. Raises if the job isn't running, or none does."""
    assert destination.job
    task = next(
        (t for t in report.tasks if (t.owner, t.id) == (destination.owner, destination.task_id)), None
    )
    if task is None or task.state != "running":
        raise GpufleetError(
            f"Job {destination.job.name} is not running: it is {task.state if task else 'gone'}."
        )
    published = {each.container: each.host for each in task.ports}.get(port)
    has_hosts_network = not destination.job.container or task.share.whole_host or destination.job.nodes > 1
    if not (published or has_hosts_network):
        raise GpufleetError(
            f"Job {destination.job.name} shares its host, so only the ports that it lists can be reached. "
            f"Add {port} to jobs.{base_name(destination.job.name)}.ports, and run `pulumi up`."
        )
    return published or port


def _listen(local: int, remote: int) -> socket.socket:
    try:
        return socket.create_server((LOOPBACK, local))
    except OSError as error:
        cause = str(error.strerror).partition(" (")[0]
        raise GpufleetError(
            f"Cannot listen on port {local}: {cause}. Write 0:{remote} for a free one."
        ) from None


class _Connection:
    """One login to the host, which serves every tunnel and is made again when it has dropped."""

    def __init__(self, destination: destinations.Destination) -> None:
        self._target, self._lock = destination, Lock()
        self.transport = destination.connect()

    def open_tunnel(self, port: int) -> Tunnel:
        with suppress(HostError):
            return _dial_loopback(self.transport, port)
        with self._lock:
            if not self.transport.is_open():
                dropped, self.transport = self.transport, self._target.connect()
                dropped.close()
        return _dial_loopback(self.transport, port)

    def close(self) -> None:
        self.transport.close()


def _dial_loopback(transport: Transport, port: int) -> Tunnel:
    """Connects to a port on the host itself, and raises the first error if no address of it leads there.

    The name comes last, since a host may not resolve it. It is for an sshd whose PermitOpen allows only that.
    """
    errors = []
    for address in (LOOPBACK, "::1", "localhost"):
        try:
            return transport.open_tunnel(address, port)
        except HostError as error:
            errors.append(error)
    raise errors[0]


def _serve(client: socket.socket, connection: _Connection, port: int) -> None:
    """Joins a client to a new tunnel, until both directions have ended."""
    try:
        with client, closing(connection.open_tunnel(port)) as tunnel:
            upstream = Thread(target=_copy, args=(client, tunnel), daemon=True)
            upstream.start()
            _copy(tunnel, client)
            upstream.join()
    except HostError as error:
        warn(str(error))


def _copy(source: Tunnel, sink: Tunnel) -> None:
    """Copies one direction of a tunnel.

    Its end is passed on alone, since the other direction may still carry a reply.
    """
    how = socket.SHUT_RDWR
    with suppress(OSError, EOFError):
        while chunk := source.recv(CHUNK_BYTES):
            sink.sendall(chunk)
        how = socket.SHUT_WR
    with suppress(OSError, EOFError):
        sink.shutdown(how)
