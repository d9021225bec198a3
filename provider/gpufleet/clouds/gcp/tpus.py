"""Single-host TPUs, which have an API of their own with no batch calls and no request ids."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from gpufleet.clouds.errors import AccessDenied, CloudError, InUse, NoCapacity
from gpufleet.clouds.gcp import families, metadata, names, network
from gpufleet.clouds.gcp.api import Api, require_reached, together
from gpufleet.clouds.gcp.errors import AlreadyExists, ApiDisabled, NotFound
from gpufleet.clouds.gcp.tags import marked, marks
from gpufleet.model.cloud import OWNER_TAG, Account, LaunchRequest, Machine, Ref
from gpufleet.model.offers import Offer

_STATES = {
    **dict.fromkeys(("CREATING", "STARTING", "RESTARTING", "REIMAGING"), "pending"),
    **dict.fromkeys(("READY", "REPAIRING", "UNKNOWN"), "running"),
    "DELETING": "terminating",
}


def _parent(api: Api, zone: str) -> str:
    return f"projects/{api.project}/locations/{zone}"


def _path(api: Api, ref: Ref) -> str:
    return f"{_parent(api, ref.zone)}/nodes/{ref.id}"


def ref_of(node: Any) -> Ref:
    return names.zonal_ref(node.name.split("/")[3], names.last(node.name))


def state_of(node: Any) -> str:
    return getattr(node.state, "name", "UNKNOWN")  # a state newer than the SDK is a bare number


def refusal(offer: Offer) -> str | None:
    if not families.is_single_host_tpu(offer.instance_type):
        return f"{offer.instance_type} spans several hosts, and only single-host TPUs are supported."
    if (offer.shape.disk_gb or 0) > families.TPU_BOOT_DISK_GB:
        return f"A TPU's boot disk is always {families.TPU_BOOT_DISK_GB} GB. Use a volume for more."
    return "TPU reservations are not supported." if offer.reservation else None


def sold(api: Api, zones: Sequence[str]) -> set[tuple[str, str]]:
    def in_zone(zone: str) -> list[tuple[str, str]]:
        try:
            pages = api.pages("tpu.list_accelerator_types", parent=_parent(api, zone))
            return [(zone, item.type_) for page in pages for item in page.accelerator_types]
        except NotFound:
            return []
        except AccessDenied as error:  # also the answer for a zone without TPUs; VMs can still be bought
            names.log.warning("TPUs in %s are left out. %s", zone, error)
            return []

    return {pair for pairs in together(in_zone, zones) for pair in pairs}


def nodes(api: Api, region: str) -> list[Any]:
    try:
        pages = list(api.pages("tpu.list_nodes", parent=_parent(api, "-")))
    except ApiDisabled:
        return []
    require_reached("tpu.list_nodes", [name for page in pages for name in page.unreachable], {region})
    return [node for page in pages for node in page.nodes if ref_of(node).region == region]


def find(api: Api, ref: Ref) -> Any | None:
    return api.find("tpu.get_node", name=_path(api, ref))


def machines(api: Api, region: str, owner: str | None) -> list[Machine]:
    return [
        _read(node)
        for node in nodes(api, region)
        if names.slot_of(names.last(node.name)) is not None
        and OWNER_TAG in node.labels
        and owner in (None, node.labels[OWNER_TAG])
    ]


def _refs(request: LaunchRequest) -> list[Ref]:
    return [
        names.zonal_ref(request.zone, names.machine_name(request, slot, tpu=True)) for slot in request.slots
    ]


def launched(api: Api, request: LaunchRequest) -> list[Machine]:
    try:
        return [_read(node) for node in together(lambda ref: find(api, ref), _refs(request)) if node]
    except ApiDisabled:
        return []


def _read(node: Any) -> Machine:
    state: Any = _STATES.get(state_of(node), "stopped")
    endpoint = next(iter(node.network_endpoints), None)
    return Machine(
        ref=ref_of(node),
        instance_type=node.accelerator_type,
        state=state,
        launched_at=node.create_time.timestamp(),
        spot=node.scheduling_config.spot,
        public_ip=(endpoint and endpoint.access_config.external_ip) or None,
        private_ip=(endpoint and endpoint.ip_address) or None,
        disk_gb=families.TPU_BOOT_DISK_GB,
        reason=state_of(node).lower() if state == "stopped" else "",
        # TERMINATED is a TPU that maintenance has ended for good.
        preempted=state_of(node) in ("PREEMPTED", "TERMINATED"),
        **marked(node),
    )


def create(api: Api, account: Account, request: LaunchRequest) -> None:
    """Start every node, then wait for each: a lack of capacity shows only at the end."""
    offer = request.offer
    if reason := refusal(offer):
        raise NoCapacity(reason)
    node = marks(account, request)
    link = network.primary(api, account, offer.region)
    node |= {
        "accelerator_type": offer.instance_type,
        "runtime_version": families.tpu_runtime(offer.instance_type),
        "scheduling_config": {"spot": offer.spot},
        "network_config": {**link.fields(), "enable_external_ips": account.public_ips},
        "metadata": metadata.metadata(account, request.public_key, tpu=True),
        "tags": network.firewall_tags(api, account, request.owner, offer.region, link),
    }
    refs = _refs(request)
    started = together(lambda ref: _start(api, ref, node), refs)
    failures = [
        error
        for error in together(lambda pair: _settle(api, *pair), zip(refs, started, strict=True))
        if error
    ]
    if failures:
        # Any other failure leaves a node's fate open, so it must not be hidden behind a stockout.
        raise min(failures, key=lambda error: isinstance(error, NoCapacity))


def _start(api: Api, ref: Ref, node: dict[str, Any]) -> Any:
    try:
        return api.call("tpu.create_node", parent=_parent(api, ref.zone), node_id=ref.id, node=node).operation
    except (NotFound, ApiDisabled) as error:
        return NoCapacity(str(error))
    except CloudError as error:
        return error


def _settle(api: Api, ref: Ref, started: Any) -> CloudError | None:
    try:
        if isinstance(started, AlreadyExists):
            for _ in api.patiently("tpu.create_node"):
                if (node := find(api, ref)) is None or state_of(node) != "CREATING":
                    break
        elif isinstance(started, CloudError):
            return started
        else:
            api.finish_tpu("tpu.create_node", started)
    except CloudError as error:
        return error
    return None


def update(api: Api, ref: Ref, field: str, value: Any) -> None:
    node = {"name": _path(api, ref), field: value}
    api.finish_tpu(
        "tpu.update_node", api.call("tpu.update_node", node=node, update_mask={"paths": [field]}).operation
    )


def impaired(api: Api, ref: Ref) -> bool:
    node = find(api, ref)
    return node is not None and (
        state_of(node) == "REPAIRING"
        or getattr(node.health, "name", "") in ("TIMEOUT", "UNHEALTHY_MAINTENANCE")
    )


def retag(api: Api, ref: Ref, tags: Mapping[str, str], remove: Sequence[str]) -> None:
    node = find(api, ref)
    if node is not None and (labels := names.relabelled(node.labels, tags, remove)) != dict(node.labels):
        with suppress(NotFound):
            update(api, ref, "labels", labels)


def terminate(api: Api, ref: Ref) -> None:
    def under_way() -> bool:
        node = find(api, ref)
        return node is None or state_of(node) == "DELETING"

    try:
        operation = api.call("tpu.delete_node", name=_path(api, ref)).operation
    except NotFound:
        return
    except InUse:
        if under_way():
            return
        raise
    for _ in api.patiently("tpu.delete_node"):
        if under_way():
            return
        if api.call("tpu.get_operation", name=operation.name).done:
            break
    api.finish_tpu("tpu.delete_node", operation)
