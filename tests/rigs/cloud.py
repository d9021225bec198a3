"""The base of the stateful cloud emulators: a loopback server, a call log, faults and a price catalog.

    with AwsRig() as rig:
        os.environ.update(rig.env())
        rig.set_capacity(rig.zones[0], rig.gpu_type.name, 3)
        rig.inject("lose", op="launch")
        cloud = rig.connect()

What a cloud holds, with its knobs, hooks and inspection, is in cloud_state.py.
"""

import contextlib
import csv
import importlib
import json
import socket
import socketserver
import ssl
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from email.message import Message
from http.client import responses
from pathlib import Path
from types import SimpleNamespace
from urllib.parse import parse_qsl

from gpufleet.clock import SYSTEM_CLOCK
from gpufleet.clouds.registry import connect
from gpufleet.model.backends import CLOUDS, capabilities
from gpufleet.model.cloud import Account
from gpufleet.model.hardware import Gpu, Shape
from gpufleet.model.offers import Offer
from tests.rigs.cloud_state import CloudState, MachineType, Refusal, RigDisk, RigMachine, RigReservation

# The neutral names of calls. Reads with no name here are "read"; logins are "auth".
CHANGING_OPS = frozenset(
    {"launch", "terminate", "stop", "start", "retag", "create_group", "delete_group"}
    | {"create_helper", "change_helper", "delete_helper"}
    | {"create_disk", "grow_disk", "retag_disk", "delete_disk", "attach", "detach"}
)
READING_OPS = frozenset(
    {"machines", "impaired", "groups", "helpers", "disks", "regions", "availability", "quotas"}
    | {"reservations", "images", "permissions", "operation", "read", "auth"}
)
REFUSING_FAULTS = {
    "fail": "server-error",
    "throttle": "throttled",
    "deny": "denied",
    **{kind: kind for kind in ("unauthenticated", "no-capacity", "no-quota", "in-use", "invalid")},
}
SPOT_SHARE = 0.4
JITTER_SECONDS = 0.5  # by which requests may arrive closer together than they were sent
NO_PROXY = {"no_proxy": "127.0.0.1"}  # without it, requests searches the environment for proxies on each call


@dataclass
class Request:
    method: str
    path: str
    query: dict
    headers: Message
    body: bytes
    target: str  # the path and query as sent

    def json(self):
        return json.loads(self.body or b"{}")


@dataclass
class Reply:
    status: int = 200
    body: bytes = b""
    headers: dict = field(default_factory=dict)

    @classmethod
    def json(cls, value, status=200, headers=None):
        return cls(
            status, json.dumps(value).encode(), {"Content-Type": "application/json", **(headers or {})}
        )


@dataclass
class Call:
    op: str  # its neutral name
    action: str  # the cloud's own
    run: Callable[[], Reply] = field(repr=False)  # called with the lock held; may raise Refusal
    region: str = ""
    params: dict = field(default_factory=dict, repr=False)
    refused: str | None = None  # the Refusal's kind

    @property
    def changing(self):
        return self.op in CHANGING_OPS


@dataclass(eq=False)
class Fault:
    kind: str
    op: str | None
    changing_only: bool
    skip: int
    times: int | None
    hits: int = 0
    reached: threading.Event = field(default_factory=threading.Event)
    released: threading.Event = field(default_factory=threading.Event)

    def release(self):
        """Ends the fault, and lets the calls that it holds go on."""
        self.released.set()

    def strikes(self, call):
        if self.released.is_set() or self.hits == self.times or (self.changing_only and not call.changing):
            return False
        if self.op not in (None, call.op, call.action):
            return False
        self.skip -= 1
        self.hits += self.skip < 0
        return self.skip < 0


class CloudRig(CloudState):
    """The base of an emulator.

    A subclass sets the class attributes, and writes the methods that raise NotImplementedError.
    """

    backend: str
    zones_by_region: dict  # two regions, each with two zones or with ("",); the first is the cheaper
    cpu_type: MachineType | None
    gpu_type: MachineType  # one GPU
    dear_gpu_type: MachineType  # one GPU, at a higher price
    cluster_type: MachineType  # eight GPUs and fast networking
    other_types: tuple = ()
    multi_attach_disk_type: str  # a DiskRequest.type that allows multi_attach
    node_identity: str  # one that exists, as a user would write it
    catalog_by_zone = False  # whether gpuhunt lists this cloud's prices by zone
    provider_data = "{}"
    container_image = "python:3.12-slim"  # one that it can pull, where machines are containers

    def route(self, request: Request) -> Call:
        """Returns the call that the request is, without changing anything."""
        raise NotImplementedError

    def refusal_reply(self, call: Call, refusal: Refusal) -> Reply:
        raise NotImplementedError

    def env(self) -> dict:
        """Returns the variables that point the real SDK here, in this process or a child."""
        raise NotImplementedError

    def new_reservation_id(self, region, zone) -> str:
        raise NotImplementedError

    def new_disk_id(self, region, zone) -> str:
        """Returns an id for a disk that a test adds, as a user would write it in `volume_id`."""
        raise NotImplementedError

    def metadata_reply(self, machine: RigMachine, request: Request) -> Reply:
        """Returns what the metadata service of a machine with an identity answers."""
        raise NotImplementedError

    def guest_env(self, host: str) -> dict:
        """Returns the variables that point a machine's SDKs at the metadata service on this HOST:PORT."""
        raise NotImplementedError

    def options(self) -> dict:
        """Returns Account.options, such as the project."""
        return {}

    def tls_context(self):
        """Returns an ssl.SSLContext, for an SDK that refuses plain HTTP."""

    def __init__(self):
        self.faults = []
        self._server = None
        super().__init__()

    def __enter__(self):
        self._serving = serving(self)
        self._server = self._serving.__enter__()
        return self

    def __exit__(self, *_):
        self.clear_faults()
        self._serving.__exit__(None, None, None)

    def reset(self):
        self.clear_faults()
        super().reset()
        self.calls = []
        self.clock = SYSTEM_CLOCK  # for rate limits; a test that skips time gives the adapter's clock here
        self._turns = {}  # by limit, when all of its turns are free again
        self.metadata_requests = []  # (machine id, Request)

    def take_turn(self, limit, seconds, burst=1):
        """Refuses a call beyond the named limit: one in `seconds`, or `burst` after a pause."""
        now = self.clock.now()
        free_at = max(self._turns.get(limit, now), now)
        if free_at - now > (burst - 1) * seconds + JITTER_SECONDS:
            raise Refusal("throttled", f"too many {limit}")
        self._turns[limit] = free_at + seconds

    @contextlib.contextmanager
    def metadata_service(self, machine_id):
        """Serves a machine's metadata on loopback, and gives the variables that lead to it."""

        def serve(request):
            with self.lock:
                self.metadata_requests.append((machine_id, request))
                return self.metadata_reply(self.machine_by_id[machine_id], request)

        with serving(SimpleNamespace(serve=serve, tls_context=lambda: None)) as server:
            yield self.guest_env(f"127.0.0.1:{server.server_address[1]}")

    @property
    def url(self):
        return f"{self._server.scheme}://127.0.0.1:{self._server.server_address[1]}"

    @property
    def regions(self):
        return tuple(self.zones_by_region)

    @property
    def region(self):
        return self.regions[0]

    @property
    def zones(self):
        """Returns the zones of the first region."""
        return tuple(self.zones_by_region[self.region])

    @property
    def types(self):
        types = (self.cpu_type, self.gpu_type, self.dear_gpu_type, self.cluster_type, *self.other_types)
        return {machine_type.name: machine_type for machine_type in types if machine_type}

    def account(self, **changes):
        return Account(self.backend, **{"regions": self.regions, "options": self.options(), **changes})

    def connect(self, **changes):
        """Returns the real adapter on this emulator's clock, for its account with these changes."""
        return connect(self.account(**changes), self.clock)

    def backend_config(self):
        """Returns what goes under `gpufleet:backends.NAME` in a stack file."""
        return {"regions": list(self.regions), **self.options()}

    def price(self, machine_type, region, spot=False):
        dearer = 1 + self.regions.index(region) / 10
        return round(machine_type.price * dearer * (SPOT_SHARE if spot else 1), 4)

    def offer(self, machine_type=None, region=None, spot=False, disk_gb=100, **changes):
        kind, region = machine_type or self.gpu_type, region or self.region
        gpus = tuple(
            Gpu("nvidia", kind.gpu_name, int(kind.gpu_memory_gib * 1024), index)
            for index in range(kind.gpu_count)
        )
        shape = Shape(kind.cpus, int(kind.memory_gib * 1024), gpus, kind.arch, kind.disk_gb or disk_gb)
        price = self.price(kind, region, spot)
        return Offer(self.backend, region, kind.sold_as or kind.name, shape, price, spot, **changes)

    def catalog_rows(self):
        return [
            {
                "instance_name": kind.sold_as or kind.name,
                "location": location,
                "price": self.price(kind, region, spot),
                "cpu": kind.cpus,
                "memory": float(kind.memory_gib),
                "gpu_count": kind.gpu_count,
                "gpu_name": kind.gpu_name,
                "gpu_memory": kind.gpu_memory_gib,
                "spot": spot,
                "disk_size": kind.disk_gb,
                "gpu_vendor": "nvidia" if kind.gpu_count else "",
                "flags": kind.flags,
                "cpu_arch": kind.arch,
                "provider_data": self.provider_data,
            }
            for kind in self.types.values()
            for region, zones in self.zones_by_region.items()
            for location in (zones if self.catalog_by_zone else [region])
            for spot in ((False, True) if capabilities(self.backend).spot else (False,))
        ]

    def add_reservation(self, machine_type=None, count=2, region=None, zone=None, **details):
        """Adds a reservation.

        `details` are RigReservation's fields. Times that suit the state are filled in.
        """
        region = region or self.region
        zone = zone or self.zones_by_region[region][0]
        day, now = 86400, int(time.time())
        start = now + {"not-started": day, "expired": -40 * day}.get(details.get("state"), -day)
        details = {"starts_at": start, "ends_at": start + 30 * day, **details}
        name = (machine_type or self.gpu_type).name
        reservation = RigReservation(
            self.new_reservation_id(region, zone), region, zone, name, count, **details
        )
        self.reservation_by_id[reservation.id] = reservation
        return reservation

    def add_disk(self, size_gb=10, region=None, zone=None, **details):
        """Adds a disk of the user's own."""
        region = region or self.region
        zone = zone or self.zones_by_region[region][0]
        disk = RigDisk(self.new_disk_id(region, zone), region, zone, size_gb, **details)
        disk.extra["planted"] = True
        self.disk_by_id[disk.id] = disk
        return disk

    def inject(self, kind, op=None, *, nth_change=None, times=1, skip=0):
        """Disturbs calls named `op` (neutrally or as the cloud does), or the Nth changing call from now.

        Before any effect: the keys of REFUSING_FAULTS, and "hang-before". After the effect: "lose" drops the
        connection, and "hang" holds the reply. Hangs set `reached` and last until `release()`. `times=None`
        goes on until then too.
        """
        assert kind in (*REFUSING_FAULTS, "lose", "hang", "hang-before"), kind
        fault = Fault(kind, op, nth_change is not None, nth_change - 1 if nth_change else skip, times)
        self.faults.append(fault)
        return fault

    def keep_groups_in_use(self, times):
        return self.inject("in-use", "delete_group", times=times)

    def clear_faults(self):
        for fault in self.faults:
            fault.release()
        self.faults = []

    def calls_to(self, op):
        return [call for call in self.calls if op in (call.op, call.action)]

    def changes(self):
        """Returns the calls that asked for a change, refused or not."""
        return [call for call in self.calls if call.changing]

    def serve(self, request):
        """Returns the reply, or None to drop the connection."""
        with self.lock:
            call = self.route(request)
            assert call.changing or call.op in READING_OPS, call.op
            self.calls.append(call)
            fault = next((fault for fault in self.faults if fault.strikes(call)), None)
        kind = fault.kind if fault else None
        if kind == "hang-before":
            fault.reached.set()
            fault.released.wait()
        reply = self._run(call, REFUSING_FAULTS.get(kind))
        if fault:
            fault.reached.set()
        if kind == "hang":
            fault.released.wait()
        return None if kind == "lose" else reply

    def _run(self, call, refusal_kind):
        with self.lock:
            try:
                if refusal_kind:
                    raise Refusal(refusal_kind, f"{call.action}: {refusal_kind}")
                if call.op == "quotas" and not self.quotas_readable:
                    raise Refusal("denied", "quotas may not be read")
                self.settle()
                if call.op == "machines":
                    self.count_listing(call.region)
                return call.run()
            except Refusal as refusal:
                call.refused = refusal.kind
                return self.refusal_reply(call, refusal)


def rig_class(backend):
    """Returns a cloud's emulator, whose folder has the name of its adapter's."""
    module = importlib.import_module(f"tests.rigs.{CLOUDS[backend].rpartition('.')[2]}")
    return getattr(module, f"{backend.title()}Rig")


def write_catalog(folder, *rigs):
    """Writes the emulators' prices to a folder for `gpufleet:catalog`, and returns it."""
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    for rig in rigs:
        rows = rig.catalog_rows()
        with (folder / f"{capabilities(rig.backend).catalog}.csv").open("w", newline="") as file:
            writer = csv.DictWriter(file, rows[0])
            writer.writeheader()
            writer.writerows(rows)
    return folder


@contextlib.contextmanager
def serving(rig):
    """Runs a loopback server for anything that has an emulator's `serve` and `tls_context`."""
    with _Server(rig) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


class _Server(socketserver.ThreadingTCPServer):
    daemon_threads = True
    request_queue_size = 256

    def __init__(self, rig):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.rig, self.scheme = rig, "http"
        if context := rig.tls_context():
            self.socket = context.wrap_socket(self.socket, server_side=True, do_handshake_on_connect=False)
            self.scheme = "https"


class _Handler(socketserver.StreamRequestHandler):
    """Serves one connection, in as much of HTTP/1.1 as the SDKs use. It is cheaper than http.server."""

    disable_nagle_algorithm = True

    def handle(self):
        with contextlib.suppress(ConnectionError, ssl.SSLEOFError):  # tests kill clients
            while request := self._read_request():
                reply = self.server.rig.serve(request)
                if reply is None:
                    with contextlib.suppress(OSError):
                        self.connection.shutdown(socket.SHUT_RDWR)
                    return
                self._write_reply(reply)

    def _read_request(self):
        """Returns the next request, or None if the client left before it had sent all of one."""
        lines = []
        while (line := self.rfile.readline()) != b"\r\n":
            if not line:
                return None
            lines.append(line.decode("latin-1"))
        method, target, _ = lines[0].split()
        headers = Message()
        for line in lines[1:]:
            name, _, value = line.partition(":")
            headers.set_raw(name, value.strip())
        if headers.get("Expect", "").lower() == "100-continue":
            self.wfile.write(b"HTTP/1.1 100 Continue\r\n\r\n")
        size = int(headers.get("Content-Length", 0))
        body = self.rfile.read(size)
        if len(body) < size:
            return None
        path, _, query = target.partition("?")
        return Request(method, path, dict(parse_qsl(query)), headers, body, target)

    def _write_reply(self, reply):
        headers = {"Content-Length": len(reply.body), **reply.headers}
        head = [f"HTTP/1.1 {reply.status} {responses.get(reply.status, '')}"]
        head += [f"{name}: {value}" for name, value in headers.items()]
        # One write, so that the client wakes once.
        self.wfile.write("\r\n".join([*head, "", ""]).encode("latin-1") + reply.body)
