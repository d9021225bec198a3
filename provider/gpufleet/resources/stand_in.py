"""Takes the place of any of our resources in an operation that must not change it."""

from typing import Any

import pulumi
from pulumi import dynamic

from gpufleet.resources.support.base import PARTLY_TARGETED


class StandInProvider(dynamic.ResourceProvider):
    """Refuses every check. The engine makes none for a resource that it leaves out, and keeps its props."""

    serialize_as_secret_always = False

    def check(self, _olds: dict[str, Any], news: dict[str, Any]) -> dynamic.CheckResult:
        return dynamic.CheckResult(news, [dynamic.CheckFailure("", PARTLY_TARGETED)])


def stand_in(kind: str, name: str, opts: pulumi.ResourceOptions) -> pulumi.Resource:
    """Registers a stand-in for the resource of this kind and name."""

    class StandIn(dynamic.Resource, module="gpufleet", name=kind):
        pass

    return StandIn(StandInProvider(), name, {}, opts)
