"""Registers resources with Pulumi's engine, and awaits users' outputs and our resources' results."""

import inspect
from collections.abc import Coroutine, Mapping
from pathlib import Path
from typing import Any, TypeVar

import pulumi

from gpufleet.errors import GpufleetError
from gpufleet.resources.support.base import Resource, unpack
from gpufleet.spec.unknown import UNKNOWN
from gpufleet.spec.yaml_file import MAX_DEPTH

T = TypeVar("T")


def run_in_background(work: Coroutine[Any, Any, T], source: pulumi.Resource) -> pulumi.Output[T]:
    """Returns the result of `work` as an Output, so that the program doesn't end before it does.

    A GpufleetError fails the program with one message.
    """

    async def with_user_errors() -> T:
        try:
            return await work
        except GpufleetError as error:
            raise pulumi.RunError(str(error)) from None

    async def constant(value: Any) -> Any:
        return value

    return pulumi.Output({source}, with_user_errors(), constant(True), constant(False))


async def resolve(value: Any, sources: set[pulumi.Resource], depth_left: int = MAX_DEPTH) -> Any:
    """Returns `value` as plain data, with UNKNOWN for what a preview can't know.

    `sources` gains the resources behind it.
    """
    if isinstance(value, pulumi.Output):
        sources |= await value.resources()
        return await resolve(await value.future(), sources, depth_left) if await value.is_known() else UNKNOWN
    if inspect.isawaitable(value):
        return await resolve(await value, sources, depth_left)
    if isinstance(value, Mapping) and depth_left:
        return {key: await resolve(item, sources, depth_left - 1) for key, item in value.items()}
    if isinstance(value, list | tuple) and depth_left:
        return [await resolve(item, sources, depth_left - 1) for item in value]
    return str(value) if isinstance(value, Path) else value


async def result_of(resource: Resource, kind: type[T]) -> T | None:
    """Returns the resource's result, or None if its step did nothing or is only being previewed."""
    text = await resource.output("result")
    return unpack(text, kind) if text and not await resource.output("unapplied") else None


def child_of(parent: pulumi.Resource, *depends_on: pulumi.Resource | None) -> pulumi.ResourceOptions:
    """Returns the options of a child of `parent` that depends on each of the others that is not None."""
    return pulumi.ResourceOptions(parent=parent, depends_on=[resource for resource in depends_on if resource])


async def twin_of(component: pulumi.Resource, *outputs: str) -> pulumi.Resource:
    """Returns a second object for a registered component, with no children and these stored outputs."""
    opts = pulumi.ResourceOptions(urn=await component.urn.future())
    return pulumi.ComponentResource(component.pulumi_resource_type, "twin", dict.fromkeys(outputs), opts)


def register_component(kind: str, name: str, parent: pulumi.Resource) -> pulumi.ComponentResource:
    """Registers a component with no outputs, which only groups its children."""
    component = pulumi.ComponentResource(
        f"gpufleet:index:{kind}", name, opts=pulumi.ResourceOptions(parent=parent)
    )
    component.register_outputs({})
    return component
