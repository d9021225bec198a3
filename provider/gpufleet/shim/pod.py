"""What a pod's boot has saved. A pod is a node that is itself a container, bought for one image."""

from __future__ import annotations

import os
from pathlib import Path

from .folder import Json, load

FOLDER = "/etc/gpufleet/pod"
IMAGE_FILE = f"{FOLDER}/image.json"
VOLUME_FOLDER = "/gpufleet-volume"  # at the top, since no job's path may be a parent of it


def is_this_host() -> bool:
    return os.path.exists(IMAGE_FILE)


def image() -> Json:
    """Returns the `env` and the `working_dir` with which the container started."""
    saved: Json = load(Path(IMAGE_FILE))
    return saved
