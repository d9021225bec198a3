"""Shortens the start of the program and the provider, which is most of the time of a small operation."""

import atexit
import gc
from functools import cache

from pulumi.runtime import settings
from pulumi.runtime.proto import ResourceInvokeRequest


@cache
def collect_less() -> None:
    """Imports and SDK models are many objects that are never garbage, and searching them took a third."""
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
