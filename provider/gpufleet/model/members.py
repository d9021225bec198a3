"""The names of a matrix's members, such as `sweep/LR=0.001,SEED=3`. Stored runs go by them."""

import hashlib
from collections.abc import Mapping
from urllib.parse import quote

_LONGEST_VALUES = 120  # well within a file name's length


def member_name(job: str, values: Mapping[str, str]) -> str:
    """Returns the name of the member with these values. What follows its one slash is a safe folder name."""
    text = ",".join(f"{name}={quote_value(values[name])}" for name in sorted(values))
    if len(text) > _LONGEST_VALUES:
        text = f"{text[: _LONGEST_VALUES - 17]}~{hashlib.sha256(text.encode()).hexdigest()[:16]}"
    return f"{job}/{text}"


def quote_value(value: str) -> str:
    """Returns a value as it is written in a name. It has no `~`, which marks a shortened name."""
    return quote(value, safe="+:@").replace("~", "%7E")


def base_name(job: str) -> str:
    """Returns the name under which a job is declared, which for a member is its matrix's."""
    return job.partition("/")[0]


def is_member(job: str) -> bool:
    return "/" in job
