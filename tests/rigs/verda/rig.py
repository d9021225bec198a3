"""Verda's routes, login, market, keys, scripts and tags."""

import base64
import json
import re
import uuid
from functools import partial
from urllib.parse import unquote

from tests.rigs.cloud import NO_PROXY, Call, CloudRig, Reply
from tests.rigs.cloud_state import MachineType, Refusal, RigThing
from tests.rigs.verda.instances import Instances
from tests.rigs.verda.volumes import Volumes
from tests.rigs.verda.wire import error_reply, parse_tags, render_tags, require

CLIENT_ID, CLIENT_SECRET = "emulated-client", "emulated-verda-secret"
PROJECT = "7a1c0b52-0000-4000-8000-000000000001"
_IMAGES = (
    "24.04.cuda13.0.docker",
    "26.04.cuda13.0.docker",
    "24.04.cuda13.2",
    "24.04.cuda12.9.docker",
    "24.04.base",
)

# The method, the path with * for an id, the neutral name, the method that answers, and its first arguments.
_ROUTES = [
    ("POST", "/oauth2/token", "auth", "log_in"),
    ("GET", "/balance", "read", "get_balance"),
    ("GET", "/locations", "regions", "list_locations"),
    ("GET", "/instance-availability", "availability", "list_stock"),
    ("GET", "/images", "images", "list_images"),
    ("POST", "/instances", "launch", "create_instance"),
    ("GET", "/instances", "machines", "list_instances"),
    ("GET", "/instances/*", "read", "get_instance"),
    ("PUT", "/instances", "terminate", "act_on_instances"),
    ("POST", "/instances/*/tags", "retag", "add_tag", "instance"),
    ("DELETE", "/instances/*/tags/*", "retag", "delete_tag", "instance"),
    ("POST", "/volumes", "create_disk", "create_volume"),
    ("GET", "/volumes", "disks", "list_volumes"),
    ("GET", "/volumes/*", "disks", "get_volume"),
    ("PUT", "/volumes", "grow_disk", "act_on_volumes"),
    ("DELETE", "/volumes/*", "delete_disk", "delete_volume"),
    ("POST", "/volumes/*/tags", "retag_disk", "add_tag", "volume"),
    ("DELETE", "/volumes/*/tags/*", "retag_disk", "delete_tag", "volume"),
    *(
        route
        for path, kind in (("/ssh-keys", "key"), ("/sshkeys", "key"), ("/scripts", "script"))
        for route in (
            ("GET", path, "helpers", "list_helpers", kind),
            ("POST", path, "create_helper", "create_helper", kind),
            ("DELETE", f"{path}/*", "delete_helper", "delete_helper", kind),
        )
    ),
]


class VerdaRig(Instances, Volumes, CloudRig):
    backend = "verda"
    zones_by_region = {"FIN-01": ("",), "FIN-03": ("",)}  # noqa: RUF012
    cpu_type = MachineType("CPU.4V.16G", 4, 16, 0.05)
    gpu_type = MachineType("1L40S.20V", 20, 60, 0.9, 1, "L40S", 48.0)
    dear_gpu_type = MachineType("1H100.80S.30V", 30, 120, 2.3, 1, "H100", 80.0)
    cluster_type = MachineType("8H100.80S.176V", 176, 1480, 18.4, 8, "H100", 80.0)

    def reset(self):
        super().reset()
        self.project, self.balance = PROJECT, 100.0
        self.tokens, self.token_seconds = {}, 600  # when each ends, by `clock`
        self.image_names = {}  # by instance type, where it can't boot the usual ones
        self.no_spot_stock = set()  # instance types
        self.spot_parameter = "is_spot"  # Verda's Python SDK sends isSpot
        self.quotes_ids = False  # a new thing's id comes as a JSON string, and not as plain text
        self.reports_each_refusal = True  # a refused delete is a 207, and not an error
        self.outage_after_launch = False  # a launch takes effect, and is answered with 503
        self.volume_listing_lag = self.volume_making_seconds = 0
        self.trash = {}  # volumes by id

    def env(self):
        return {
            "VERDA_BASE_URL": f"{self.url}/v1",
            "VERDA_CLIENT_ID": CLIENT_ID,
            "VERDA_CLIENT_SECRET": CLIENT_SECRET,
            **NO_PROXY,
        }

    def everything(self):
        return super().everything() + list(self.trash.values())

    def new_id(self):
        return str(uuid.uuid4())

    def new_disk_id(self, region, zone):
        return self.new_id()

    def id_reply(self, thing_id, status=201):
        return Reply.json(thing_id, status) if self.quotes_ids else Reply(status, thing_id.encode())

    def route(self, request):
        for method, pattern, op, name, *first in _ROUTES:
            if method == request.method and (
                match := re.fullmatch("/v1" + pattern.replace("*", "([^/]+)"), request.path)
            ):
                params = request.query if method == "GET" else request.json()
                answer = partial(getattr(self, name), *first, params, *map(unquote, match.groups()))
                run = partial(self._answer, request, op, answer)
                region = params.get("location_code", "") if method == "POST" else ""
                return Call(op, f"{method} {pattern}", run, region, params)
        raise AssertionError(f"the emulator has no {request.method} {request.path}")

    def _answer(self, request, op, answer):
        if not request.headers.get("User-Agent"):
            raise Refusal("denied", "User-Agent is required")
        token = request.headers.get("Authorization", "").removeprefix("Bearer ")
        if op != "auth" and self.tokens.get(token, 0) <= self.clock.now():
            raise Refusal("unauthenticated")
        result = answer()
        return result if isinstance(result, Reply) else Reply.json(result)

    def refusal_reply(self, call, refusal):
        return error_reply(refusal)

    def log_in(self, body):
        require(body["grant_type"] == "client_credentials", "Invalid grant type")
        if (body["client_id"], body["client_secret"]) != (CLIENT_ID, CLIENT_SECRET):
            raise Refusal("unauthenticated")
        claims = json.dumps({"project_id": self.project, "jti": self.serial()}).encode()
        token = f"e30.{base64.urlsafe_b64encode(claims).decode().rstrip('=')}.c2ln"
        self.tokens[token] = self.clock.now() + self.token_seconds
        return {
            "access_token": token,
            "refresh_token": self.new_id(),
            "token_type": "Bearer",
            "scope": "cloud-api-v1",
            "expires_in": self.token_seconds,
        }

    def get_balance(self, _):
        return {"amount": self.balance, "currency": "usd"}

    def list_locations(self, _):
        return [{"code": region, "name": region, "country_code": "FI"} for region in self.regions]

    def list_stock(self, query):
        lacking = self.no_spot_stock if query.get(self.spot_parameter) == "true" else ()
        stock = {
            region: [name for name in self.types if self.room(region, name) > 0 and name not in lacking]
            for region in self.regions
        }
        return [
            {"location_code": region, "availabilities": names} for region, names in stock.items() if names
        ]

    def images_of(self, instance_type):
        return [
            {"id": str(uuid.uuid5(uuid.NAMESPACE_OID, name)), "name": name, "image_type": name, "details": []}
            for name in self.image_names.get(instance_type, _IMAGES)
        ]

    def list_images(self, query):
        return self.images_of(query.get("instance_type"))

    def helper(self, kind, thing_id):
        thing = self.helper_by_id.get(thing_id)
        if not thing or thing.kind != kind:
            raise Refusal("not-found", f"{kind} not found")
        return thing

    def list_helpers(self, kind, _):
        return [{"id": thing.id, **thing.extra} for thing in self.helper_by_id.values() if thing.kind == kind]

    def create_helper(self, kind, body):
        require(body["name"] and body[kind], f"name and {kind} should not be empty")
        thing = RigThing(self.new_id(), "", kind=kind, extra={"name": body["name"], kind: body[kind]})
        self.helper_by_id[thing.id] = thing
        return self.id_reply(thing.id)

    def delete_helper(self, kind, _, thing_id):
        del self.helper_by_id[self.helper(kind, thing_id).id]
        return Reply(200)

    def add_tag(self, kind, body, thing_id):
        thing = getattr(self, kind)(thing_id)
        thing.tags = parse_tags([body], thing.tags)
        return Reply.json(render_tags(thing.tags)[-1], 201)

    def delete_tag(self, kind, _, thing_id, key):
        if getattr(self, kind)(thing_id).tags.pop(key, None) is None:
            raise Refusal("not-found", "Tag not found")
        return Reply(204)
