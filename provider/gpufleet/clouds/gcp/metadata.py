"""What a VM boots from, and what it does first."""

import re
from typing import Any

from gpufleet.clouds.errors import CloudError
from gpufleet.clouds.gcp.api import Api
from gpufleet.clouds.gcp.names import relative
from gpufleet.model.cloud import Account
from gpufleet.model.offers import Offer

DEFAULT_USER = "ubuntu"
_GPU_IMAGE = "projects/deeplearning-platform-release/global/images/family/common-cu129-ubuntu-2404-nvidia-580"
_CPU_IMAGE = "projects/ubuntu-os-cloud/global/images/family/ubuntu-2404-lts-"
_IMAGE = re.compile(
    r"(?:projects/(?P<project>[^/]+)/)?(?:global/images/)?(?P<family>family/)?(?P<name>[^/]+)"
)

# A node counts as ready once it can be logged in to, so logins wait for Docker. cloud-init runs this before
# sshd starts, and only where the guest agent will run the script that lets them in again.
_HOLD_LOGINS = """\
#cloud-config
bootcmd:
  - |
    if ! command -v docker && ! command -v podman && command -v google_metadata_script_runner; then
      echo 'gpufleet is installing Docker' > /etc/nologin
    fi
"""

_INSTALL_DOCKER = """\
#!/bin/bash
trap 'grep -qs gpufleet /etc/nologin && rm /etc/nologin; true' EXIT
command -v docker || command -v podman || ! command -v apt-get && exit
export DEBIAN_FRONTEND=noninteractive
# Unattended upgrades often hold apt's locks on a first boot.
until timeout 60 apt-get -q update && apt-get -qy -o DPkg::Lock::Timeout=60 install docker.io; do
  [ $SECONDS -lt 240 ] || exit
  sleep 5
done
if command -v nvidia-ctk; then
  nvidia-ctk runtime configure --runtime=docker && systemctl restart docker
fi
"""


def user_of(account: Account) -> str:
    user = account.user or DEFAULT_USER
    if not re.fullmatch(r"[A-Za-z0-9_][A-Za-z0-9._-]{0,31}", user):
        raise CloudError(f"backends.gcp.user: {user!r} is not a login name. Use letters, digits and `._-`.")
    return user


def metadata(account: Account, public_key: str, tpu: bool = False) -> dict[str, str]:
    items = {
        "ssh-keys": f"{user_of(account)}:{public_key.strip()}",
        "enable-oslogin": "FALSE",  # a project's OS Login would override the key
        "startup-script": _INSTALL_DOCKER,
    }
    return items if tpu else {**items, "user-data": _HOLD_LOGINS}  # the TPU service writes its own


def image(api: Api, account: Account, offer: Offer) -> Any:
    default = (
        _GPU_IMAGE if offer.shape.gpus else _CPU_IMAGE + {"x86": "amd64", "arm": "arm64"}[offer.shape.arch]
    )
    written = account.images.get(offer.region) or account.images.get("*") or default
    found = None
    if match := _IMAGE.fullmatch(relative(written)):
        project = match["project"] or api.project
        if match["family"]:
            found = api.find("images.get_from_family", project=project, family=match["name"])
        else:
            found = api.find("images.get", project=project, image=match["name"])
    if found is None:
        raise CloudError(
            f"GCP has no image {written}. Set backends.gcp.image to projects/PROJECT/global/images/NAME "
            "or projects/PROJECT/global/images/family/FAMILY."
        )
    return found
