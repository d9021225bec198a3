"""Asks the shim's own modules about the GPUs of a folder."""

from gpufleet.shim import devices, health, inventory, outside
from gpufleet.shim.folder import load, save
from gpufleet.shim.tasks import Task

A100 = ("NVIDIA A100-SXM4-80GB", 81920)
NO_PID = 1 << 23  # above the kernel's highest


def checked(folder):
    health.check(folder)
    return load(folder.health)[-1]


def listed(folder, *keys):
    health.check(folder)
    return [tuple(gpu.get(key) for key in keys) for gpu in inventory.last_seen(folder).gpus]


def job_on(folder, *indices, image=None, **env):
    """Returns the definition of a task that is made now."""
    health.check(folder)
    gpus = inventory.last_seen(folder).gpus
    held = [gpu for gpu in gpus if gpu["index"] in indices]
    program = {"image": image, "privileged": False, "env": env}
    return {"gpus": held, "program": program}


def seen_by(folder, definition):
    return devices.visibility(devices.as_of_now(folder, definition))


def outsiders(folder, spare_ended=True):
    found = outside.find(folder, inventory.take(folder).gpus, spare_ended)
    return [(each["gpu"], each["pid"]) for each in found]


def add_task(folder, gpu, records=(), **status):
    made = Task(folder, f"on-{gpu}")
    made.path.mkdir(parents=True)
    save(made.spec_file, {"share": {"gpus": [gpu]}, "gpus": records})
    made.update(**status)
