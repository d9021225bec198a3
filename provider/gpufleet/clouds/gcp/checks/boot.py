"""Checks what root disks are made from: the images, and the key."""

from collections.abc import Sequence
from functools import partial

from gpufleet.clouds.errors import NoCapacity
from gpufleet.clouds.gcp import encryption, families, images, quotas
from gpufleet.clouds.gcp.api import Api
from gpufleet.clouds.gcp.checks.finding import Finding, checked
from gpufleet.clouds.gcp.default_images import default_image
from gpufleet.clouds.gcp.errors import KEY_HINT, KEY_ROLE, NotFound
from gpufleet.clouds.gcp.names import basename
from gpufleet.model.checks import Check
from gpufleet.model.cloud import LaunchRequest

_ARCHITECTURES = {"x86": "X86_64", "arm": "ARM64"}
_SET_IMAGE = "Set `image` to a current one for this machine type."


def check_images(api: Api, launches: Sequence[LaunchRequest]) -> list[Check]:
    """Checks each image once. A TPU has none: it runs a runtime of Google's."""
    distinct = {
        (vm.image or default_image(vm.offer), vm.offer.shape.arch): vm
        for vm in launches
        if not families.is_tpu_offer(vm.offer)
    }
    return [
        checked("image", basename(name) if isinstance(name, str) else "default", partial(_ask_image, api, vm))
        for (name, _), vm in distinct.items()
    ]


def _ask_image(api: Api, launch: LaunchRequest) -> str:
    try:
        image = images.image_for(api, launch)
    except (images.NoImage, NoCapacity) as error:
        raise Finding(str(error), _SET_IMAGE) from error
    if image.deprecated.state in ("OBSOLETE", "DELETED"):
        raise Finding(f"{image.name} is {image.deprecated.state.lower()}", _SET_IMAGE)
    wanted = _ARCHITECTURES[launch.offer.shape.arch]
    if image.architecture in _ARCHITECTURES.values() and image.architecture != wanted:
        detail = f"{image.name} is for {image.architecture}, and {launch.offer.instance_type} is {wanted}"
        raise Finding(detail, _SET_IMAGE)
    return f"nodes will boot {image.name}"


def check_key(api: Api, region: str) -> list[Check]:
    name = api.account.kms_key(region)
    return [checked("kms-key", basename(name), partial(_ask_key, api, region, name))] if name else []


def _ask_key(api: Api, region: str, name: str) -> str:
    if reason := encryption.key_mismatch(api.account, region):
        raise Finding(reason, "Give kms_key a key for each region.")
    try:
        key = api.call_rest("cloudkms.get", name)
    except NotFound as error:
        raise Finding(f"{name} doesn't exist", "Set kms_key to an existing key.") from error
    if key.get("purpose") != "ENCRYPT_DECRYPT":
        raise Finding(f"its purpose is {key.get('purpose')}", "Set kms_key to a symmetric encryption key.")
    if key.get("primary", {}).get("state") != "ENABLED":
        raise Finding("its primary version is not enabled", "Enable that version, or make another primary.")
    number = quotas.project(api).default_service_account.partition("-")[0]
    agent = f"service-{number}@compute-system.iam.gserviceaccount.com"
    bindings = api.call_rest("cloudkms.get_policy", f"{name}:getIamPolicy").get("bindings", ())
    if not any(
        each["role"] == KEY_ROLE and f"serviceAccount:{agent}" in each["members"] for each in bindings
    ):
        detail = f"the key's own policy doesn't let {agent} use it, though its ring's or its project's may"
        raise Finding(detail, KEY_HINT, "unknown")
    return "it is enabled, and Compute Engine may use it"
