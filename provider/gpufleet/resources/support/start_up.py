"""Shortens the start of the program and the provider, which is most of the time of a small operation."""

import atexit
import gc
from functools import cache

from pulumi.runtime import settings
from pulumi.runtime.proto import ResourceInvokeRequest


@cache
def collect_less() -> None:
    """Makes garbage collection rare in a Pulumi program, whose imports are many objects and no garbage.

    It does nothing in the provider's process, which has no monitor, and which users' own providers share.
    """
    if settings.get_monitor():
        gc.set_threshold(200_000)
        atexit.register(gc.freeze)  # or Python searches them all again as it exits


@cache
def start_provider() -> object:
    """Has the engine start the provider's process now, so that it loads while the program does.

    Any call to the provider does that. Nothing waits for the answer, but gRPC cancels a call that is not
    kept. Under mocks or with no engine there is nothing to start.
    """
    invoke = getattr(settings.get_monitor(), "Invoke", None)
    request = ResourceInvokeRequest(tok="pulumi-python:dynamic:start")
    return invoke.future(request) if invoke and hasattr(invoke, "future") else None
