"""What `gpufleet doctor` asks of a host. Finding it out changes nothing."""

from __future__ import annotations

import glob
import os
import shutil
import sys

from . import commands, facts, health, home, inventory, kernel, outside, service
from .folder import Folder, Json
from .runtime import Runtime

_SECONDS = 20
_NVIDIA = "0x10de"


def checkup(folder: Folder) -> Json:
    found = inventory.take(folder)
    may_sudo = (folder.read_settings() or {}).get("service") == "sudo"
    state = health.history_with_check(folder, found, may_sudo)[-1]
    runtime, runtime_error = _runtime()
    host = facts.gather(folder, found.gpus)
    outsiders = None if found.error else outside.find(folder, found.gpus, spare_ended=True)
    return {
        "user": home.user_name(os.getuid()),
        "python": ".".join(map(str, sys.version_info[:3])),
        "folder": str(folder.path),
        "folder_obstacle": home.obstacle(folder),
        "shape": host["shape"],
        "container_disk_gb": host["container_disk_gb"],
        "failed_gpus": state.get("failed_gpus", []),
        "outside_processes": outsiders or [],
        "health": state["level"],
        "health_reason": state["reason"],
        "driver": _driver(found),
        "lacks_driver": not any(card["vendor"] == "nvidia" for card in found.cards) and _has_nvidia_card(),
        "runtime": runtime,
        "runtime_error": runtime_error,
        "has_nvidia_toolkit": _has_nvidia_toolkit(runtime),
        "linger": _linger(),
    }


def _driver(found: inventory.Inventory) -> str:
    if found.error or not any(gpu["vendor"] == "nvidia" for gpu in found.cards):
        return ""
    answer = commands.run(["nvidia-smi", "--query-gpu=driver_version", inventory.CSV], _SECONDS)
    return commands.one_line(answer.text.partition("\n")[0]) if answer.ok else ""


def _has_nvidia_card() -> bool:
    return any(kernel.read(device / "class").startswith("0x03") for device in kernel.pci_devices(_NVIDIA))


def _runtime() -> tuple[str | None, str]:
    """Returns the first runtime that works, or else why Docker does not, if it is installed."""
    error = ""
    for name in facts.container_runtimes():
        if name == "podman":  # it has no daemon to ask, and even `podman --version` leaves folders behind
            return name, ""
        answer = Runtime(name, False).run("version", timeout=_SECONDS)
        error = f"{name}: {answer.error_text}"
        if not answer.ok and not commands.is_root() and commands.can_be_root():
            answer = Runtime(name, True).run("version", timeout=_SECONDS)
        if answer.ok:
            return name, ""
    return None, error


def _has_nvidia_toolkit(runtime: str | None) -> bool:
    """Returns whether the host has what the runtime needs to give a container NVIDIA GPUs."""
    if runtime == "docker":
        return bool(shutil.which("nvidia-container-runtime-hook"))
    specs = (path for folder in ("/etc/cdi", "/var/run/cdi") for path in glob.glob(f"{folder}/*"))
    return any("nvidia.com/gpu" in kernel.read(path) for path in specs)


def _linger() -> str:
    if not service.has_systemd():
        return "no-systemd"
    if commands.is_root():
        return "root"
    if service.lingers():
        return "on"
    question = ["pkcheck", "--action-id", "org.freedesktop.login1.set-self-linger", "--process"]
    is_allowed = commands.run([*question, str(os.getpid())], _SECONDS).ok or commands.can_be_root()
    return "allowed" if is_allowed else "off"
