"""Reads and changes the tags of Verda's instances and volumes."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from urllib.parse import quote

from gpufleet.clouds.marks import MAX_LENGTH
from gpufleet.clouds.verda.api import Api, Json, NotFound


def tags_of(thing: Json) -> dict[str, str]:
    return {tag["key"]: tag.get("value") or "" for tag in thing.get("tags") or ()}


def tag_list(tags: Mapping[str, str]) -> list[Json]:
    """Returns the tags in Verda's form. Only a stack's name can be too long, and it is only for people."""
    return [
        {"key": key, "value": value[:MAX_LENGTH]} if value else {"key": key} for key, value in tags.items()
    ]


def change_tags(api: Api, path: str, tags: Mapping[str, str], remove: Sequence[str]) -> None:
    """Changes the tags of the thing at `path`, unless it is gone.

    Verda has no edit of a tag, so that is a removal and an addition. Removals come first, to make room.
    """
    if (thing := api.find(path)) is None:
        return
    present = tags_of(thing)
    changed = {key: value for key, value in tags.items() if present.get(key) != value[:MAX_LENGTH]}
    for key in sorted(present.keys() & {*changed, *(set(remove) - tags.keys())}):
        with suppress(NotFound):
            api.call("DELETE", f"{path}/tags/{quote(key, safe='')}")
    for tag in tag_list(changed):
        api.call("POST", f"{path}/tags", tag)
