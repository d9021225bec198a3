"""Finds the jobs that a name stands for: a job, a matrix, or the members that have some values."""

import re
from collections.abc import Mapping
from urllib.parse import unquote

from gpufleet.model.desired import Job
from gpufleet.model.members import base_name, is_member, member_name
from gpufleet.text import natural_key


def matching_jobs(jobs: Mapping[str, Job], name: str) -> list[str]:
    """Returns the labels that a name such as `sweep` or `sweep/SEED=3,LR=0.1` stands for, in order."""
    if name in jobs:
        return [name]
    values = parse_values(name)
    if values is None:
        return []
    base = base_name(name)

    def has_values(job: Job) -> bool:
        return all(job.variables.get(key) in (value, unquote(value)) for key, value in values.items())

    members = (label for label in jobs if is_member(label) and base_name(label) == base)
    return sorted((label for label in members if has_values(jobs[label])), key=natural_key)


def parse_values(name: str) -> dict[str, str] | None:
    """Returns the values after a name's slash, or None if they are not `NAME=VALUE,...`."""
    text = name.partition("/")[2]
    pairs = [pair.partition("=") for pair in re.split(r",(?=\w+=)", text)] if text else []
    values = {key: value for key, equals, value in pairs if equals}
    return values if len(values) == len(pairs) else None


def canonical_name(name: str) -> str:
    """Returns the label that a job or member of this name would have."""
    values = parse_values(name)
    if not values or re.search(r"~[0-9a-f]{16}$", name):  # a long name is cut short, and ends in a digest
        return name.removesuffix("/")
    return member_name(base_name(name), {key: unquote(value) for key, value in values.items()})
