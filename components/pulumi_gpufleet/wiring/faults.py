"""Puts off failing for faults in the world until every component has done all else that it can."""

import asyncio
from contextvars import ContextVar
from typing import Any

import pulumi

from gpufleet.errors import GpufleetError
from gpufleet.resources.support.base import Resource
from pulumi_gpufleet.wiring.registration import run_in_background


class Faults:
    """The faults of one operation. In a preview each is a warning."""

    _current: ContextVar["Faults | None"] = ContextVar("faults", default=None)

    def __init__(self) -> None:
        self._messages: dict[str, None] = {}  # an ordered set
        self._work: list[pulumi.Output[Any]] = []

    @classmethod
    def of_operation(cls) -> "Faults":
        faults = cls._current.get() or cls()
        cls._current.set(faults)
        return faults

    @property
    def any(self) -> bool:
        return bool(self._messages)

    def add(self, component: pulumi.Resource, *messages: str) -> None:
        for message in messages:
            if pulumi.runtime.is_dry_run() and message not in self._messages:
                pulumi.log.warn(f"{message}\nThe update will do everything else, and then fail.", component)
            self._messages[message] = None

    async def add_from(self, component: pulumi.Resource, resource: Resource) -> bool:
        """Waits for the resource's step, and returns whether it had a fault."""
        if fault := await resource.output("fault"):
            self.add(component, fault)
        return bool(fault)

    def fail_after(self, work: pulumi.Output[Any], component: pulumi.Resource) -> None:
        """Has the update fail with any faults, once this work and that of all other components has ended.

        No output depends on the failure, so the stack's outputs and the user's own resources are not lost.
        """
        self._work.append(work)
        run_in_background(self._fail_last(), component)

    async def _fail_last(self) -> None:
        awaited = 0
        while awaited < len(self._work):
            awaited = len(self._work)
            await asyncio.gather(*(work.future() for work in self._work))
        messages, self._messages = self._messages, {}
        if messages and not pulumi.runtime.is_dry_run():
            raise GpufleetError("\n".join([*messages, "Everything else was done."]))
