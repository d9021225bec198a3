"""Finds the Pulumi project that a folder lies in, and names its stacks in a cloud."""

import re
from pathlib import Path
from typing import Any

import yaml


def find_project(start: Path) -> tuple[Path, dict[str, Any]]:
    """Returns the folder of the nearest Pulumi.yaml, and its keys; with none, `start` and no keys."""
    for folder in (start, *start.parents):
        for file in (folder / "Pulumi.yaml", folder / "Pulumi.yml"):
            if file.exists():
                return folder, yaml.safe_load(file.read_bytes())
    return start, {}


def stack_label(project: str, stack: str) -> str:
    """Returns the stack's name in the characters that every cloud takes in a tag."""
    return re.sub(r"[^a-z0-9_-]", "-", f"{project}-{stack}".lower())[:63]
