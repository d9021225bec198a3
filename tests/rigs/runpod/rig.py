"""The emulator's routes, login, quota and refusals, with its volumes and registry logins."""

import json
import math
import re
from http.client import responses
from urllib.parse import unquote

from gpufleet.clock import SYSTEM_CLOCK
from tests.rigs.cloud import NO_PROXY, Call, CloudRig, Reply
from tests.rigs.cloud_state import MachineType, Refusal, RigDisk, RigThing
from tests.rigs.runpod.pods import Pods
from tests.rigs.runpod.spec import find_spec

API_KEY = "rpa_ACCOUNT0KEY0OF0THE0EMULATOR"
SOLD_OUT = "There are no longer any instances available with the requested specifications. Please refresh."

_ROUTES = {
    "GET /catalog/datacenters": ("regions", "list_data_centers"),
    "GET /catalog/gpus": ("availability", "list_gpus"),
    "GET /pods": ("machines", "list_pods"),
    "POST /pods": ("launch", "create_pod"),
    "DELETE /pods/ID": ("terminate", "delete_pod"),
    "GET /pods/ID/logs": ("read", "pod_logs"),
    "GET /registries": ("helpers", "list_logins"),
    "POST /registries": ("create_helper", "create_login"),
    "DELETE /registries/ID": ("delete_helper", "delete_login"),
    "GET /network-volumes": ("disks", "list_volumes"),
    "POST /network-volumes": ("create_disk", "create_volume"),
    "GET /network-volumes/ID": ("disks", "get_volume"),
    "PATCH /network-volumes/ID": ("retag_disk", "update_volume"),
    "DELETE /network-volumes/ID": ("delete_disk", "delete_volume"),
}
# The status of each kind of refusal, and its words where they are always the same.
_REFUSALS = {
    "no-capacity": (400, SOLD_OUT),
    "not-in-zone": (400, SOLD_OUT),
    "rule": (400, None),
    "in-use": (400, None),
    "unauthenticated": (401, "invalid bearer token"),
    "no-quota": (402, "insufficient balance"),
    "denied": (403, None),
    "not-found": (404, None),
    "invalid": (422, "Request validation failed."),
    "throttled": (429, "rate limit exceeded for the minute window"),
    "server-error": (500, "internal server error"),
}


class RunpodRig(Pods, CloudRig):
    """Runpod's Secure Cloud. Where its spec is at hand, a request or reply that breaks it fails the test."""

    backend = "runpod"
    zones_by_region = {"EU-RO-1": ("",), "US-KS-2": ("",)}  # noqa: RUF012
    cpu_type = None
    gpu_type = MachineType("NVIDIA L4", 12, 50, 0.43, 1, "L4", 24)
    dear_gpu_type = MachineType("NVIDIA L40S", 16, 94, 0.86, 1, "L40S", 48)
    cluster_type = MachineType("NVIDIA H100 80GB HBM3", 160, 1000, 21.52, 8, "H100", 80)
    double_gpu_type = MachineType("2 x NVIDIA L4", 25, 101, 0.86, 2, "L4", 24, sold_as="NVIDIA L4")
    other_types = (double_gpu_type,)
    multi_attach_disk_type = "STANDARD"

    def __init__(self):
        self.violations = []  # of the spec
        super().__init__()

    def __exit__(self, *details):
        super().__exit__(*details)
        self.check_spec()

    def reset(self):
        self.check_spec()
        super().reset()
        self.spec = find_spec()
        self.quotas_raised = True  # Runpod limits what an account spends, and not how many pods it has
        self.calls_per_minute = 60  # not on the system's clock, where a test would wait out the minute
        self.page_size = 100
        self.port_polls = 0  # so many listings show a running pod with no public ports
        self.endless_logs = False
        self.out_of_credit = False
        self.barred_gpus, self.missing_images = set(), set()
        self.private_images = {}  # the username and password that each needs
        self.hidden_volumes = set()  # the ids that listings leave out
        self.on_pod = None  # (RigMachine), once it exists and has its volume
        self._window = (-math.inf, 0)  # when it began, and its calls

    def check_spec(self):
        """Fails if the spec was broken since the last check. `reset` and leaving the emulator call it."""
        violations, self.violations = self.violations, []
        assert not violations, "\n".join(violations)

    def env(self):
        return {"RUNPOD_API_BASE_URL": self.url, "RUNPOD_API_KEY": API_KEY, **NO_PROXY}

    def new_disk_id(self, region, zone):
        return f"v{self.serial():09x}"

    def route(self, request):
        path = request.path.removeprefix("/v2")
        item = re.match(r"/(?:pods|registries|network-volumes)/([^/]+)", path)
        action = f"{request.method} {path[: item.start(1)] + 'ID' + path[item.end(1) :] if item else path}"
        op, method = _ROUTES.get(action, ("read", None))
        if method == "update_volume" and "size" in request.json():
            op = "grow_disk"
        errors = self.spec.request_errors(request) if self.spec else []
        self.violations += [f"the request {action}: {error}" for error in errors]

        def run():
            if request.headers.get("Authorization") != f"Bearer {API_KEY}":
                raise Refusal("unauthenticated")
            self._count_call()
            if errors:
                raise Refusal("invalid", "; ".join(errors))
            if not method:
                raise Refusal("not-found", "resource not found")
            return getattr(self, method)(request, *map(unquote, item.groups() if item else ()))

        return Call(op, action, run, params={**request.query, **request.json()})

    def serve(self, request):
        reply = super().serve(request)
        if reply is None:
            return None
        with self.lock:
            if self._is_limited() and reply.status != 401:
                left = max(0, self.calls_per_minute - self._window[1])
                reply.headers["RateLimit"] = f'"minute";r={left};t={self._window_seconds()}'
            if self.spec and (errors := self.spec.reply_errors(request, reply)):
                self.violations += [f"the reply to {request.method} {request.path}: {e}" for e in errors]
                return _problem(418, f"the emulator broke the spec: {errors}")
        return reply

    def refusal_reply(self, call, refusal):
        status, detail = _REFUSALS[refusal.kind]
        reply = _problem(status, detail or refusal.message, [refusal.message] if status == 422 else None)
        if status == 429:
            is_spent = self._is_limited() and self._window[1] >= self.calls_per_minute
            reply.headers["Retry-After"] = self._window_seconds() if is_spent else 1
        return reply

    def _is_limited(self):
        return self.calls_per_minute and self.clock is not SYSTEM_CLOCK

    def _count_call(self):
        began, calls = self._window
        if self.clock.now() >= began + 60:
            began, calls = self.clock.now(), 0
        if self._is_limited() and calls >= self.calls_per_minute:
            raise Refusal("throttled")
        self._window = began, calls + 1

    def _window_seconds(self):
        return math.ceil(max(0, self._window[0] + 60 - self.clock.now()))

    def list_data_centers(self, request):
        traits = {
            "region": "UNKNOWN",
            "networkVolumeTypes": ["STANDARD"],
            "compliance": [],
            "globalNetwork": False,
        }
        return Reply.json({"dataCenters": [{"id": name, "name": name, **traits} for name in self.regions]})

    def list_logins(self, request):
        return Reply.json({"registries": [_login(login) for login in self.helper_by_id.values()]})

    def create_login(self, request):
        body = request.json()
        extra = {"name": body["name"], "login": (body["username"], body["password"])}
        login = RigThing(f"r{self.serial():024x}", "", kind="registry login", extra=extra)
        self.helper_by_id[login.id] = login
        return Reply.json(_login(login), 201)

    def delete_login(self, request, login_id):
        if login_id not in self.helper_by_id:
            raise Refusal("rule", "Registry auth not found")
        if any(pod.extra["body"].get("registry") == login_id for pod in self.live_machines()):
            raise Refusal("in-use", "Registry credential is in use by a pod and cannot be deleted")
        del self.helper_by_id[login_id]
        return Reply(204)

    def list_volumes(self, request):
        listed = [disk for disk in self.disk_by_id.values() if disk.id not in self.hidden_volumes]
        return Reply.json({"networkVolumes": [_volume(disk) for disk in listed]})

    def create_volume(self, request):
        body = request.json()
        region, kind = body["dataCenter"], body.get("type", "STANDARD")
        _check_size(body["size"])
        if region not in self.regions:
            raise Refusal("rule", f"data center {region} does not support network volumes")
        disk = RigDisk(self.new_disk_id(region, ""), region, "", body["size"], kind, multi_attach=True)
        disk.extra["name"] = body["name"]
        self.disk_by_id[disk.id] = disk
        return Reply.json(_volume(disk), 201)

    def get_volume(self, request, disk_id):
        return Reply.json(_volume(self._disk(disk_id)))

    def update_volume(self, request, disk_id):
        body, disk = request.json(), self._disk(disk_id)
        if "size" in body:
            _check_size(body["size"])
            if body["size"] < disk.size_gb:
                raise Refusal("rule", "network volume storage cannot be reduced")
            self.resize_disk(disk, body["size"])
        if "name" in body:
            disk.extra["name"] = body["name"]
        return Reply.json(_volume(disk))

    def delete_volume(self, request, disk_id):
        if (disk := self._disk(disk_id)).attachments:
            raise Refusal("in-use", "You must remove this network volume from all pods before deleting it.")
        self.remove_disk(disk)
        return Reply(204)

    def _disk(self, disk_id):
        if disk_id not in self.disk_by_id:
            raise Refusal("not-found", "network volume not found")
        return self.disk_by_id[disk_id]


def _check_size(size):
    if not 10 <= size <= 4096:
        raise Refusal("invalid", "size: expected a number from 10 to 4096")


def _login(login):
    return {"id": login.id, "name": login.extra["name"]}


def _volume(disk):
    name, kind = disk.extra.get("name", "my data"), disk.type or "STANDARD"
    return {"id": disk.id, "name": name, "size": disk.size_gb, "dataCenter": disk.region, "type": kind}


def _problem(status, detail, errors=None):
    body = {
        "title": responses[status],
        "status": status,
        "detail": detail,
        **({"errors": errors} if errors else {}),
    }
    return Reply(status, json.dumps(body).encode(), {"Content-Type": "application/problem+json"})
