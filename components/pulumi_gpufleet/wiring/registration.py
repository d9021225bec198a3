"""Waiting for the engine: for users' outputs, and for what our resources decide and make."""

import inspect
import tempfile
from collections.abc import Callable, Coroutine, Mapping
from pathlib import Path
from typing import Any, TypeVar

import pulumi

from gpufleet.errors import GpufleetError
from gpufleet.resources.support.base import Resource, unpack
from gpufleet.spec.unknown import UNKNOWN
from gpufleet.spec.yaml_file import MAX_DEPTH

T = TypeVar("T")
R = TypeVar("R", bound=Resource)


def in_background(work: Coroutine[Any, Any, T], source: pulumi.Resource) -> pulumi.Output[T]:
    """The program doesn't end before `work` does. A user's fault fails it with one message."""

    async def reported() -> T:
        try:
            return await work
        except GpufleetError as error:
            raise pulumi.RunError(str(error)) from None

    async def constant(value: Any) -> Any:
        return value

    return pulumi.Output({source}, reported(), constant(True), constant(False))


async def resolved(value: Any, sources: set[pulumi.Resource], room: int = MAX_DEPTH) -> Any:
    """Plain data, with UNKNOWN for what a preview can't know. `sources` gains the resources behind it."""
    if isinstance(value, pulumi.Output):
        sources |= await value.resources()
        return await resolved(await value.future(), sources, room) if await value.is_known() else UNKNOWN
    if inspect.isawaitable(value):
        return await resolved(await value, sources, room)
    if isinstance(value, Mapping) and room:
        return {key: await resolved(item, sources, room - 1) for key, item in value.items()}
    if isinstance(value, list | tuple) and room:
        return [await resolved(item, sources, room - 1) for item in value]
    return str(value) if isinstance(value, Path) else value


async def decided(register: Callable[[Path], R], kind: type[T]) -> tuple[R, T]:
    """A deciding resource, and its decision of this run."""
    with tempfile.TemporaryDirectory(prefix="gpufleet-") as folder:
        decision_file = Path(folder, "decision")
        resource = register(decision_file)
        stored = await resource.decision.future()
        # The engine skips `check` for a resource that --target leaves out.
        text = decision_file.read_text() if decision_file.exists() else stored
    if not text:
        raise GpufleetError("gpufleet's resources depend on each other. Run without --target.")
    return resource, unpack(text, kind)


async def result_of(resource: Resource, kind: type[T]) -> T | None:
    """None in the preview of a create or an update."""
    text = await resource.result.future()
    return unpack(text, kind) if text else None


def under(parent: pulumi.Resource, *depends_on: pulumi.Resource | None) -> pulumi.ResourceOptions:
    return pulumi.ResourceOptions(parent=parent, depends_on=[resource for resource in depends_on if resource])


def group(kind: str, name: str, parent: pulumi.Resource) -> pulumi.ComponentResource:
    component = pulumi.ComponentResource(
        f"gpufleet:index:{kind}", name, opts=pulumi.ResourceOptions(parent=parent)
    )
    component.register_outputs({})
    return component
