"""Tells whether an NVSwitch machine's GPUs can be used. Until Fabric Manager has joined them, CUDA fails."""

from __future__ import annotations

from . import commands, kernel, pod, processes
from .inventory import CSV, LIST_SECONDS

WAIT_SECONDS = 300
_UNIT = "nvidia-fabricmanager.service"
_NVIDIA, _BRIDGE = "0x10de", "0x0680"  # an NVSwitch's PCI vendor and class


def await_fabric() -> str:
    """Starts Fabric Manager if that is needed, and waits for it. Returns why it is not up, if it is not."""
    if not obstacle():
        return ""
    commands.run(commands.as_root(["systemctl", "start", "--no-block", _UNIT]))
    processes.wait_until(lambda: not obstacle(), WAIT_SECONDS)
    left = obstacle()
    return left and f"Fabric Manager was not up after {WAIT_SECONDS:g} s: {left}"


def obstacle() -> str:
    """Returns what shows that the fabric is not up, or "" if it is or the machine has none."""
    answer = commands.run(["nvidia-smi", "--query-gpu=fabric.state,fabric.status", CSV], LIST_SECONDS)
    rows = [line.partition(",") for line in answer.text.splitlines()] if answer.ok else []
    for index, (state, _, outcome) in enumerate(rows):
        is_refused = state == "Completed" and "success" not in outcome.lower() and "N/A" not in outcome
        if state == "In Progress" or is_refused:
            return f"GPU {index} has the fabric state {state}, and the status {outcome.strip()}"
    # GPUs before the H100 have no such state. A guest that is not given the switches needs no manager.
    # A pod sees its host's switches, and not their manager.
    if any(state == "Completed" for state, _, _ in rows) or not _has_switches() or pod.is_this_host():
        return ""
    state = commands.run(["systemctl", "is-active", _UNIT]).text.strip()
    return "" if state == "active" else f"{_UNIT} is {state or 'missing'}"


def _has_switches() -> bool:
    return any(kernel.read(device / "class").startswith(_BRIDGE) for device in kernel.pci_devices(_NVIDIA))
