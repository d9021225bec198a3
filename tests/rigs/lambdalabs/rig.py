"""Lambda's routes, instances, SSH keys and images."""

import re
import uuid
from functools import partial

from tests.rigs.cloud import NO_PROXY, Call, CloudRig, Reply
from tests.rigs.cloud_state import MachineType, Refusal, RigMachine, RigThing
from tests.rigs.lambdalabs.wire import error_reply, read_tags, require

API_KEY = "secret_emulated_0123456789abcdef.Abcdefghijklmnopqrstuvwxyz012345"
GB_PER_GIB = 1.074  # by which gpuhunt multiplies Lambda's sizes
BURST = 5  # Lambda doesn't say how it counts requests, and threads that skip time send theirs together
_STATUSES = {
    "pending": "booting",
    "running": "active",
    "terminating": "terminating",
    "terminated": "terminated",
}
_ROUTES = (
    ("GET /regions", "regions", "_regions"),
    ("GET /images", "images", "_images"),
    ("GET /instance-types", "availability", "_instance_types"),
    ("GET /instances", "machines", "_instances"),
    ("GET /instances/(.+)", "read", "_instance"),
    ("POST /instances/(.+)", "retag", "_update"),
    ("POST /instance-operations/launch", "launch", "_launch"),
    ("POST /instance-operations/terminate", "terminate", "_terminate"),
    ("GET /ssh-keys", "helpers", "_keys"),
    ("POST /ssh-keys", "create_helper", "_add_key"),
    ("DELETE /ssh-keys/(.+)", "delete_helper", "_delete_key"),
)


class LambdaRig(CloudRig):
    """A late failure ends its machine, unless it is "unhealthy", which is then the machine's status."""

    backend = "lambda"
    zones_by_region = {"us-east-1": ("",), "us-west-1": ("",)}  # noqa: RUF012
    cpu_type = None  # gpuhunt leaves such types out
    gpu_type = MachineType("gpu_1x_a10", 30, 200, 1.29, 1, "A10", 24, disk_gb=1400)
    dear_gpu_type = MachineType("gpu_1x_h100_pcie", 26, 200, 3.29, 1, "H100", 80, disk_gb=1024)
    cluster_type = MachineType("gpu_8x_h100_sxm5", 208, 1800, 31.92, 8, "H100", 80, disk_gb=22528)
    arm_type = MachineType("gpu_1x_gh200", 64, 432, 3.99, 1, "GH200", 96, "arm", 4096, flags="lambda-arm")
    other_types = (arm_type,)

    def reset(self):
        super().reset()
        self.page_size = None  # of a listing that asks for none
        self.retired_types = set()
        families = [
            ("lambda-stack-24-04", "x86_64"),
            ("lambda-stack-24-04", "arm64"),
            ("gpu-base-24-04", "x86_64"),
        ]
        self.images = [
            {
                "id": str(uuid.uuid4()),
                "family": family,
                "architecture": architecture,
                "region": _region(region),
            }
            for family, architecture in families
            for region in self.regions
        ]

    def env(self):
        return {"LAMBDA_API_KEY": API_KEY, "LAMBDA_API_BASE_URL": f"{self.url}/api/v1", **NO_PROXY}

    def catalog_rows(self):
        return [
            row | {size: row[size] * GB_PER_GIB for size in ("memory", "disk_size")}
            for row in super().catalog_rows()
        ]

    def route(self, request):
        asked = f"{request.method} {request.path.removeprefix('/api/v1')}"
        params = request.query | request.json()
        for pattern, op, method in _ROUTES:
            if found := re.fullmatch(pattern, asked):
                answer = partial(getattr(self, method), params, *found.groups())
                return Call(op, asked, partial(self._answer, request, answer), params=params)
        return Call(
            "read", asked, lambda: Reply.json({"error": {"code": "global/not-found", "message": ""}}, 404)
        )

    def refusal_reply(self, call, refusal):
        return error_reply(refusal)

    def preempt(self, machine_id):
        with self.lock:
            self.machine_by_id[machine_id].preempted = True
            self.stop(machine_id)

    def guest_powered_off(self, machine):
        """Leaves the instance in the account, where it is billed and fails its health checks."""
        machine.impaired = True
        if self.on_stop:
            self.on_stop(machine.id)

    def machine_failed(self, machine):
        if machine.failure == "unhealthy":
            machine.impaired = True
        else:
            super().machine_failed(machine)

    def add_key(self, name, public_key):
        key = RigThing(uuid.uuid4().hex, "", kind="ssh-key", extra={"name": name, "public_key": public_key})
        self.helper_by_id[key.id] = key
        return key

    def _answer(self, request, answer):
        self.take_turn("requests", 1, BURST)
        if request.headers.get("Authorization") != f"Bearer {API_KEY}":
            raise Refusal("unauthenticated")
        data = answer()
        return data if isinstance(data, Reply) else Reply.json({"data": data})

    def _regions(self, _):
        return [_region(name) for name in self.regions]

    def _images(self, _):
        return self.images

    def _instance_types(self, _):
        return {
            name: {
                "instance_type": _instance_type(kind),
                "regions_with_capacity_available": [
                    _region(r) for r in self.regions if self.room(r, name) > 0
                ],
            }
            for name, kind in self.types.items()
            if name not in self.retired_types
        }

    def _instances(self, params):
        listed = [machine for machine in self.machine_by_id.values() if self.visible(machine)]
        size = int(params.get("page_size") or self.page_size or (50 if "page_token" in params else 0))
        if not size:
            return Reply.json({"data": list(map(self._describe, listed)), "page_token": None})
        older = [m for m in reversed(listed) if m.extra["serial"] < float(params.get("page_token", "inf"))]
        token = str(older[size - 1].extra["serial"]) if len(older) > size else None
        return Reply.json({"data": list(map(self._describe, older[:size])), "page_token": token})

    def _instance(self, _, machine_id):
        return self._describe(self._find(machine_id))

    def _update(self, body, machine_id):
        machine = self._find(machine_id)
        if "tags" in body:
            machine.tags = read_tags(body["tags"])
        return self._describe(machine)

    def _launch(self, body):
        self.take_turn("launches", 12)
        region, name, key_names = (
            body.get(key) for key in ("region_name", "instance_type_name", "ssh_key_names")
        )
        require(region and name, "region_name and instance_type_name are required")
        require(len(key_names or ()) == 1, "exactly one SSH key must be specified")
        require(len(body.get("name", "")) <= 64, "name")
        require(len(body.get("user_data", "")) <= 1 << 20, "user_data")
        tags = read_tags(body.get("tags", ()))
        keys = [key for key in self.helpers() if key.extra["name"] == key_names[0]]
        if not keys or region not in self.regions or name not in self.types.keys() - self.retired_types:
            raise Refusal("not-found", "The SSH key, region or instance type does not exist.")
        if len(keys) > 1:
            raise Refusal("server-error", code="global/unknown")
        kind = self.types[name]
        wanted = {"region": _region(region), "architecture": _architecture(kind), **body.get("image", {})}
        if not any(wanted.items() <= image.items() for image in self.images):
            raise Refusal("not-found", "The image does not exist.")
        self.grant(region, "", name, 1, 1)
        machine = RigMachine(
            uuid.uuid4().hex, region, "", name, tags, keys[0].extra["public_key"],
            disk_gb=kind.disk_gb, user="ubuntu", extra={"request": body, "serial": self.serial()},
        )  # fmt: skip
        return {"instance_ids": [self.start_machine(machine).id]}

    def _terminate(self, body):
        require(body.get("instance_ids"), "instance_ids")
        # Lambda doesn't say what becomes of the others where one is unknown, so this takes the worst case.
        machines = [self._find(machine_id) for machine_id in body["instance_ids"]]
        for machine in machines:
            self.end_machine(machine)
        return {"terminated_instances": list(map(self._describe, machines))}

    def _keys(self, _):
        return list(map(_describe_key, self.helpers()))

    def _add_key(self, body):
        require(1 <= len(body.get("name", "")) <= 64, "name")
        require(re.fullmatch(r"ssh-\S+ [\w+/=]+( .*)?", body["public_key"]), "public_key")
        if any(key.extra["name"] == body["name"] for key in self.helpers()):
            raise Refusal("invalid", "Key name must be unique")
        return _describe_key(self.add_key(body["name"], body["public_key"]))

    def _delete_key(self, _, key_id):
        if not self.helper_by_id.pop(key_id, None):
            raise Refusal("not-found", "The requested resource was not found.", "global/not-found")
        return {}

    def _find(self, machine_id):
        if machine_id not in self.machine_by_id:
            raise Refusal("not-found", "Specified instance does not exist.")
        return self.machine_by_id[machine_id]

    def _describe(self, machine):
        request, status = machine.extra["request"], _STATUSES.get(machine.state, "preempted")
        addresses = {"ip": machine.address, "private_ip": machine.private_address}
        return {
            "id": machine.id,
            "name": request.get("name", ""),
            "status": "unhealthy" if machine.impaired and status in ("booting", "active") else status,
            **(addresses if machine.state == "running" else {}),
            "ssh_key_names": request["ssh_key_names"],
            "file_system_names": [],
            "region": _region(machine.region),
            "instance_type": _instance_type(self.types[machine.instance_type]),
            "tags": [{"key": key, "value": value} for key, value in machine.tags.items()],
        }


def _region(name):
    return {"name": name, "description": "USA"}


def _architecture(kind):
    return "arm64" if kind.arch == "arm" else "x86_64"


def _instance_type(kind):
    gpu = f"{kind.gpu_name} ({kind.gpu_memory_gib} GB)"
    specs = {
        "vcpus": kind.cpus,
        "memory_gib": kind.memory_gib,
        "storage_gib": kind.disk_gb,
        "gpus": kind.gpu_count,
    }
    return {
        "name": kind.name,
        "description": f"{kind.gpu_count}x {gpu}",
        "gpu_description": gpu,
        "price_cents_per_hour": round(kind.price * 100),
        "specs": specs,
        "architecture": _architecture(kind),
    }


def _describe_key(key):
    return {"id": key.id, "name": key.extra["name"], "public_key": key.extra["public_key"]}
