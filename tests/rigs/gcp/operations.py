"""Emulates long-running operations. A change takes effect at once, and its operation ends later."""

import time
import uuid
from collections.abc import Callable
from dataclasses import dataclass

from tests.rigs.cloud_state import Refusal
from tests.rigs.gcp import wire
from tests.rigs.gcp.wire import route


@dataclass
class Operation:
    fields: dict
    scope: str  # zones/ZONE, regions/REGION, global or locations/ZONE
    ends_at: float
    failure: Refusal | None = None
    until: Callable[[], bool] | None = None

    @property
    def done(self):
        return self.until() if self.until else time.time() >= self.ends_at


class Operations:
    def begin(self, scope, kind, target, *, target_id=0, failure=None, until=None, request_id=None):
        name = f"operation-{self.serial()}"
        fields = {"name": name, "operationType": kind, "targetLink": wire.url(f"{scope}/{target}")}
        fields |= {"targetId": str(target_id), "insertTime": wire.stamp(time.time())}
        if scope != "global":
            fields[scope.split("/")[0].removesuffix("s")] = wire.url(scope)
        if request_id:
            fields["clientOperationId"] = request_id
        self.operations[name] = Operation(fields, scope, time.time() + self.operation_seconds, failure, until)
        return {**fields, "status": "RUNNING"}

    def replay(self, request_id):
        """Returns the operation that a request id was first used for, however that ended."""
        if request_id is None:
            return None
        wire.require(uuid.UUID(request_id).int, "requestId", "It must be a non-zero UUID.")
        earlier = (op for op in self.operations.values() if op.fields.get("clientOperationId") == request_id)
        return next(map(self.show_operation, earlier), None)

    def show_operation(self, operation):
        if not operation.done:
            return {**operation.fields, "status": "RUNNING"}
        bulk = operation.fields["operationType"] == "bulkInsert"
        failure = wire.operation_error(operation.failure, bulk) if operation.failure else {}
        return {**operation.fields, "status": "DONE", **failure}

    def operation_at(self, scope, name):
        if name not in self.operations or self.operations[name].scope != scope:
            raise wire.missing(f"{scope}/operations/{name}")
        return self.operations[name]

    @route(
        "zone_operations.wait",
        "operation",
        "POST /zones/{zone}/operations/{name}/wait",
        "compute.zoneOperations.get",
    )
    def wait_in_zone(self, request):
        return self.show_operation(self.operation_at(f"zones/{request.zone}", request.name))

    @route(
        "zone_operations.get",
        "operation",
        "GET /zones/{zone}/operations/{name}",
        "compute.zoneOperations.get",
    )
    def get_in_zone(self, request):
        return self.wait_in_zone(request)

    @route(
        "region_operations.wait",
        "operation",
        "POST /regions/{region}/operations/{name}/wait",
        "compute.regionOperations.get",
    )
    def wait_in_region(self, request):
        return self.show_operation(self.operation_at(f"regions/{request.region}", request.name))

    @route(
        "global_operations.wait",
        "operation",
        "POST /global/operations/{name}/wait",
        "compute.globalOperations.get",
    )
    def wait_globally(self, request):
        return self.show_operation(self.operation_at("global", request.name))

    @route("zone_operations.list", "read", "GET /zones/{zone}/operations", "compute.zoneOperations.list")
    def list_operations(self, request):
        here = [
            operation for operation in self.operations.values() if operation.scope == f"zones/{request.zone}"
        ]
        return self.listing(request, map(self.show_operation, reversed(here)))
