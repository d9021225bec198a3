"""A new machine's metadata: its login, and the scripts that it runs first."""

import re

from gpufleet.clouds.errors import CloudError
from gpufleet.model.cloud import Account

DEFAULT_USER = "ubuntu"

# A machine is ready once it can be logged in to, so logins wait for Docker. cloud-init runs this before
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


def login_user(account: Account) -> str:
    """Returns the user to log in as. Raises if the configured one is not a login name."""
    user = account.user or DEFAULT_USER
    if not re.fullmatch(r"[A-Za-z0-9_][A-Za-z0-9._-]{0,31}", user):
        raise CloudError(f"backends.gcp.user: {user!r} is not a login name. Use letters, digits and `._-`.")
    return user


def launch_metadata(account: Account, public_key: str, tpu: bool = False) -> dict[str, str]:
    """Returns the metadata that admits the key, and installs Docker where the image lacks it."""
    items = {
        "ssh-keys": f"{login_user(account)}:{public_key.strip()}",
        "enable-oslogin": "FALSE",  # a project's OS Login would override the key
        "startup-script": _INSTALL_DOCKER,
    }
    return items if tpu else {**items, "user-data": _HOLD_LOGINS}  # the TPU service writes its own
