"""Runpod's pods, their logs and the stock of GPUs.

A RigMachine's `extra` has what its container is run with: `image`, `entrypoint`, `cmd`, `argv` (both of
those), `env` (with what Runpod adds), `ports` (the public one, by the container's), `login` (a username and a
password, or None) and `mounts` (the folder, by volume id).
"""

import json
import re
from datetime import datetime, timezone

from tests.rigs.cloud import Reply
from tests.rigs.cloud_state import Refusal, RigMachine

_FIELDS = {
    "name",
    "image",
    "cloud",
    "dataCenterIds",
    "gpu",
    "disk",
    "args",
    "ports",
    "env",
    "registry",
    "mounts",
}
_ACTIONS = {"RUNNING": ["stop", "restart"], "EXITED": ["start"], "ERROR": ["start"]}
_STATUSES = {"running": "RUNNING", "terminated": "TERMINATED", "stopping": "EXITED", "stopped": "EXITED"}


class Pods:
    """The part of RunpodRig that has pods."""

    # What a host does to a pod. `on_launch` can't call these, since the pod is not listed yet: `on_pod` can.

    def fail_pull(self, pod_id, error=None):
        """Has the pull fail with the Docker daemon's error. The pod stays STARTING, and is billed."""
        pod = self.machine_by_id[pod_id]
        image = pod.extra["image"]
        error = error or f"manifest for {image} not found: manifest unknown: manifest unknown"
        self._hold(
            pod,
            f"error pulling image: Error response from daemon: {error}",
            f"error creating container: Error response from daemon: No such image: {image}",
        )

    def fail_start(self, pod_id, error):
        """Has each start of the container fail with the runtime's error. The pod stays STARTING."""
        pod = self.machine_by_id[pod_id]
        failed = f"error starting container: Error response from daemon: OCI runtime create failed: {error}"
        self._hold(pod, *[_start_line(pod), failed] * 3)

    def hang(self, pod_id):
        """Has the pull go on for ever."""
        self._hold(self.machine_by_id[pod_id], "3f4ca61aafcd Downloading")

    def keep_exiting(self, pod_id, output=""):
        """Has the container print this and exit, again and again. Runpod restarts it each time."""
        with self.lock:
            pod = self.machine_by_id[pod_id]
            pod.extra["exiting"], pod.ssh_port = True, 0  # its ports are mapped, but nothing listens
            pod.extra["logs"]["system"] += [_start_line(pod)] * 3
            pod.extra["logs"]["container"] += output.splitlines() * 3

    def _hold(self, pod, *lines):
        with self.lock:
            pod.failure, pod.extra["held"] = "held", True
            pod.extra["logs"]["system"] += lines
            self._move(pod, "pending")

    def machine_failed(self, machine):
        if not machine.extra.get("held"):
            machine.extra["error"] = True
            self.halt(machine, "stopped")

    # Calls

    def create_pod(self, request):
        body = request.json()
        if unknown := body.keys() - _FIELDS:
            raise Refusal("invalid", f"unexpected properties {sorted(unknown)}")
        gpu, region = body["gpu"], (body.get("dataCenterIds") or self.regions)[0]
        kind = self._type_of(gpu["id"], gpu.get("count", 1))
        mounts = {mount["volumeId"]: mount["path"] for mount in body.get("mounts", {}).get("network", [])}
        self._check_create(body, region, kind, mounts)
        self.grant(region, "", kind.name, 1, 1)

        pod_id, args = f"p{self.serial():013x}", body.get("args", "")
        command = json.loads(args) if args.startswith("{") else {"cmd": args.split()}
        argv = [*command.get("entrypoint", []), *command.get("cmd", [])]
        tcp = [int(port.split("/")[0]) for port in body.get("ports", []) if port.endswith("/tcp")]
        ports = {port: 20000 + self.serial() % 10000 for port in tcp}
        login = self.helper_by_id.get(body.get("registry"))
        added = {"RUNPOD_POD_ID": pod_id, "RUNPOD_API_KEY": f"rpa_POD{pod_id}", "RUNPOD_DC_ID": region}
        key = re.search(r"ssh-(rsa|ed25519) [\w+/=]+", " ".join(argv))
        pod = RigMachine(pod_id, region, "", kind.name, public_key=key[0] if key else "", user="root")
        pod.disk_gb, pod.ssh_port = body.get("disk"), ports.get(22, 0)
        pod.extra = {
            "body": body,
            "image": body["image"],
            "entrypoint": command.get("entrypoint"),
            "cmd": command.get("cmd"),
            "argv": argv,
            "env": {**body.get("env", {}), **added, "RUNPOD_GPU_COUNT": str(kind.gpu_count)},
            "ports": ports,
            "login": login and login.extra["login"],
            "mounts": mounts,
            "logs": {"system": [f"create container {body['image']}"], "container": []},
            "created_at": self.clock.now(),
        }
        self.start_machine(pod)
        for disk_id, folder in mounts.items():
            self.attach_at_launch(self.disk_by_id[disk_id], pod, folder, folder=folder)
        if (needed := self.private_images.get(body["image"])) and needed != pod.extra["login"]:
            self.fail_pull(pod_id, f"pull access denied for {body['image']}, it may require 'docker login'")
        elif body["image"] in self.missing_images:
            self.fail_pull(pod_id)
        elif self.on_pod:
            self.on_pod(pod)
        return Reply.json(self._pod(pod, "PROVISIONING"), 201)

    def _check_create(self, body, region, kind, mounts):
        gpu = body["gpu"]
        if self.out_of_credit:
            raise Refusal("no-quota")
        if gpu["id"] in self.barred_gpus:
            raise Refusal("denied", "your account cannot access this GPU pool")
        if len(mounts) > 1:
            raise Refusal("invalid", "mounts.network: expected array length <= 1")
        if body.get("registry") and body["registry"] not in self.helper_by_id:
            raise Refusal("rule", "Registry auth not found")
        for disk_id in mounts:
            if disk_id not in self.disk_by_id:
                raise Refusal("not-found", "network volume not found")
            if self.disk_by_id[disk_id].region != region:
                raise Refusal("rule", "the network volume is in another data center")
        if (
            kind is None
            or region not in self.regions
            or gpu.get("minVcpuCountPerGpu", 0) * kind.gpu_count > kind.cpus
            or gpu.get("minRamPerGpu", 0) * kind.gpu_count > kind.memory_gib
        ):
            raise Refusal("no-capacity")

    def list_pods(self, request):
        pods = [pod for pod in self.live_machines() if self.visible(pod)]
        after = [pod for pod in pods if pod.id > request.query.get("cursor", "")]
        page = after[: int(request.query.get("limit", self.page_size))]
        more = len(after) > len(page)
        paging = {"nextCursor": page[-1].id if more else None, "hasNextPage": more}
        return Reply.json({"pods": [self._pod(pod) for pod in page], "pagination": paging})

    def delete_pod(self, request, pod_id):
        pod = self._live_pod(pod_id)
        if pod.extra.get("locked"):
            raise Refusal("rule", "pod is locked")
        self._finish_termination(pod)  # the API has no state between: it leaves the listings at once
        return Reply(204)

    def pod_logs(self, request, pod_id):
        pod, source = self._live_pod(pod_id), request.query.get("source")
        at = _time(pod.extra["created_at"])
        events = [
            f"id: {at}/{index:012}\ndata: {json.dumps({'ts': at, 'source': name, 'line': line})}\n\n"
            for name, lines in pod.extra["logs"].items()
            if source in (None, name)
            for index, line in enumerate(lines)
        ]
        body = "".join(events[-int(request.query.get("tail", 100)) :]).encode()
        # Runpod never ends the stream. Promising more has the same effect, at the cost of the client's wait.
        endless = {"Content-Length": len(body) + 1000} if self.endless_logs else {}
        return Reply(200, body, {"Content-Type": "text/event-stream", **endless})

    def list_gpus(self, request):
        query, rows = request.query, {}
        if ("include" in query) != ("product" in query):
            raise Refusal("rule", "include=AVAILABILITY and product go together")
        for kind in self.types.values():
            name, price = kind.sold_as or kind.name, kind.price / kind.gpu_count
            rows[name] = {
                "id": name,
                "name": kind.gpu_name,
                "pool": None,
                "manufacturer": "NVIDIA",
                "memory": int(kind.gpu_memory_gib),
                "secure": True,
                "community": False,
                "price": {"secure": price, "community": 0},
                "maxCount": {"secure": 8, "community": 0},
            }
            wanted = self._type_of(name, int(query.get("count", 1)))
            places = [
                {
                    "id": region,
                    "name": region,
                    "availability": "LOW" if self.room(region, wanted.name) > 0 else "NONE",
                }
                for region in self.regions
                if wanted and (region, wanted.name) not in self.unsold
            ]
            if places and "include" in query:
                rows[name]["dataCenters"] = places
        return Reply.json({"gpus": list(rows.values())})

    def _type_of(self, gpu_id, count):
        kinds = self.types.values()
        return next((k for k in kinds if (k.sold_as or k.name, k.gpu_count) == (gpu_id, count)), None)

    def _live_pod(self, pod_id):
        pod = self.machine_by_id.get(pod_id)
        if pod is None or pod.state == "terminated":
            raise Refusal("not-found", "pod not found")
        return pod

    def _pod(self, pod, status=None):
        body, kind = pod.extra["body"], self.types[pod.instance_type]
        status = status or ("ERROR" if pod.extra.get("error") else _STATUSES.get(pod.state, "STARTING"))
        return {
            "id": pod.id,
            "name": body["name"],
            "status": status,
            "actions": [*_ACTIONS.get(status, ["stop"]), "terminate"],
            "image": body["image"],
            "args": body.get("args", ""),
            "disk": pod.disk_gb or 20,
            "ports": body.get("ports", []),
            "env": body.get("env", {}),
            "registry": body.get("registry"),
            "mounts": body.get("mounts", {}),
            "gpu": {"id": body["gpu"]["id"], "count": kind.gpu_count},
            "cloud": "SECURE",
            "dataCenterId": None if status == "PROVISIONING" or pod.extra.get("unplaced") else pod.region,
            "cudaVersion": "12.8",
            "ssh": {"proxy": None, "direct": None},
            "template": None,
            "cost": 0.0 if status == "EXITED" else self.price(kind, pod.region),
            "locked": bool(pod.extra.get("locked")),
            "globalNetworking": {"enabled": False},
            "runtime": self._runtime(pod) if status == "RUNNING" else None,
            "createdAt": _time(pod.extra["created_at"]),
            "startedAt": _time(pod.extra["created_at"]) if status == "RUNNING" else None,
        }

    def _runtime(self, pod):
        is_mapped = self.polls >= pod.changed_at_poll + self.port_polls
        ports = [{"private": 19123, "public": 60231, "type": "http", "ip": "100.65.0.2"}] + [
            {"private": private, "public": public, "type": "tcp", "ip": pod.address}
            if is_mapped
            else {"private": private, "public": None, "type": "tcp", "ip": None}
            for private, public in pod.extra["ports"].items()
        ]
        uptime = 0 if pod.extra.get("exiting") else int(self.clock.now() - pod.extra["created_at"])
        return {"uptime": uptime, "ports": ports}


def _start_line(pod):
    return f"start container for {pod.extra['image']}: begin"


def _time(seconds):
    return datetime.fromtimestamp(seconds, timezone.utc).strftime("%Y-%m-%dT%H:%M:%SZ")
