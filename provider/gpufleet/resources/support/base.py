"""The base classes of our dynamic resources: the form of their props, and how they fail.

Props are `format`, `args`, `keys` and `payload` (both secret), `decision` (what `check` adds) and `result`
(what `create` and `update` add). Each is a record as JSON text, so no number turns into a float on the way.
"""

import base64
import os
import select
import sys
import threading
import traceback
import zlib
from collections.abc import Callable, Mapping
from functools import cache, cached_property
from pathlib import Path
from typing import Any, ClassVar, Generic, TypeVar

import pulumi
from pulumi import dynamic

from gpufleet.errors import GpufleetError
from gpufleet.model.access import Keyring
from gpufleet.model.codec import decode, encode
from gpufleet.resources.support.session import Session

FORMAT = 1
# The engine writes the whole state at every step, so a large fleet's records would cost time quadratically.
PACK_ABOVE = 16_384
PACKED = "zlib:"

A = TypeVar("A")
T = TypeVar("T")


def pack(record: Any, kind: Any = None) -> str:
    """Returns a record as a prop: JSON text, compressed when it is large."""
    text = encode(record, kind)
    return (
        PACKED + base64.b64encode(zlib.compress(text.encode())).decode() if len(text) > PACK_ABOVE else text
    )


def unpack(text: str, kind: type[T]) -> T:
    """Returns the record that `pack` stored."""
    return decode(
        zlib.decompress(base64.b64decode(text[len(PACKED) :])) if text.startswith(PACKED) else text, kind
    )


class Props(Generic[A]):
    """A resource's props, read as records. Raises for a format that is newer than ours."""

    def __init__(self, raw: Mapping[str, Any], kind: type[A]) -> None:
        if raw["format"] > FORMAT:
            raise GpufleetError(
                f"This stack's state has format {raw['format']:.0f}, and this gpufleet reads up to "
                f"format {FORMAT}. Upgrade pulumi-gpufleet."
            )
        self.raw, self._kind = raw, kind

    @cached_property
    def args(self) -> A:
        return unpack(self.raw["args"], self._kind)

    @property
    def keys(self) -> Keyring:
        return unpack(self.raw.get("keys") or "{}", Keyring)

    def get(self, prop: str, kind: type[T]) -> T | None:
        return unpack(self.raw[prop], kind) if self.raw.get(prop) else None

    def need(self, prop: str, kind: type[T]) -> T:
        return unpack(self.raw[prop], kind)

    def differs(self, other: "Props[A]", prop: str) -> bool:
        return self.raw.get(prop) != other.raw.get(prop)


def keys_of(old: Props[A] | None, new: Props[A]) -> Keyring:
    """Returns the keys of both. One that left the configuration still leads to the nodes behind it."""
    return {**(old.keys if old else {}), **new.keys}


class Provider(dynamic.ResourceProvider, Generic[A]):
    """Turns Pulumi's calls into six hooks on typed props, which each resource overrides as it needs.

    Pulumi stores a provider by its module and class name, so it has no state but the session.
    """

    serialize_as_secret_always = False
    args_type: type[A]
    delete_first: ClassVar[bool] = False  # when it is replaced
    session = Session()  # shared by all the providers of this process, which serves one operation

    def decide(self, old: Props[A] | None, new: Props[A]) -> dict[str, str]:
        """Returns the props to add in `check`. `old` has the last checked inputs, even with no diff."""
        return {}

    def needs_replacing(self, old: Props[A], new: Props[A]) -> bool:
        """Returns whether `new` is another thing than `old`."""
        return False

    def has_work(self, old: Props[A], new: Props[A]) -> bool:
        """Returns whether there is anything to update."""
        return old.args != new.args or old.keys != new.keys

    def apply(self, old: Props[A] | None, new: Props[A]) -> str | None:
        """Creates or updates the thing, and returns the `result` prop."""
        return None

    def remove(self, old: Props[A]) -> None:
        """Deletes the thing, and succeeds if it is gone already."""

    def refresh(self, old: Props[A]) -> dict[str, str] | None:
        """Returns the outputs to change, or None if the thing no longer exists."""
        return {}

    def configure(self, req: dynamic.ConfigureRequest) -> None:
        _set_up_process()

    def check(self, _olds: dict[str, Any], news: dict[str, Any]) -> dynamic.CheckResult:
        inputs = {key: value for key, value in news.items() if key != "decision_file"}
        try:
            added = self.decide(self._props(_olds) if _olds else None, self._props(news))
        except GpufleetError as error:
            return dynamic.CheckResult(inputs, [dynamic.CheckFailure("", str(error))])
        if "decision_file" in news:
            Path(news["decision_file"]).write_text(added["decision"])
        return dynamic.CheckResult({**inputs, **added}, [])

    def diff(self, _id: str, _olds: dict[str, Any], _news: dict[str, Any]) -> dynamic.DiffResult:
        old, new = self._props(_olds), self._props(_news)
        if self.needs_replacing(old, new):
            return dynamic.DiffResult(True, ["args"], delete_before_replace=self.delete_first)
        return dynamic.DiffResult(self.has_work(old, new))

    def create(self, props: dict[str, Any]) -> dynamic.CreateResult:
        id_ = type(self).__name__.removesuffix("Provider").lower()
        return dynamic.CreateResult(id_, {**props, "result": self.apply(None, self._props(props))})

    def update(self, _id: str, _olds: dict[str, Any], _news: dict[str, Any]) -> dynamic.UpdateResult:
        return dynamic.UpdateResult({**_news, "result": self.apply(self._props(_olds), self._props(_news))})

    def delete(self, _id: str, _props: dict[str, Any]) -> None:
        self.remove(self._props(_props))

    def read(self, id_: str, props: dict[str, Any]) -> dynamic.ReadResult:
        changes = self.refresh(self._props(props))
        if changes is None:
            return dynamic.ReadResult("", {})
        return dynamic.ReadResult(id_, {**props, **changes})

    def _props(self, raw: Mapping[str, Any]) -> Props[A]:
        return Props(raw, self.args_type)


class Resource(dynamic.Resource):
    """A resource as the program registers it."""

    provider_type: ClassVar[type[Provider[Any]]]
    result: pulumi.Output[str | None]
    decision: pulumi.Output[str]
    payload: pulumi.Output[str]

    def __init__(
        self,
        name: str,
        args: object,
        opts: pulumi.ResourceOptions,
        *,
        keys: Keyring | None = None,
        payload: str | None = None,
        decision_file: Path | None = None,
    ) -> None:
        """Registers it. `check` writes to `decision_file`, since outputs go stale when nothing changes."""
        props: dict[str, Any] = {"format": FORMAT, "args": pack(args), "result": None}
        if keys:
            props["keys"] = pulumi.Output.secret(encode(dict(sorted(keys.items())), Keyring))
        if payload is not None:
            props["payload"] = pulumi.Output.secret(payload)
        if decision_file:
            props |= {"decision_file": str(decision_file), "decision": None}
        super().__init__(self.provider_type(), name, props, opts)


def log(text: str) -> None:
    """Shows the user a line. The engine prints a provider's standard error as it comes."""
    sys.stderr.write(text + "\n")
    sys.stderr.flush()


@cache
def _set_up_process() -> None:
    """Prepares the provider's process, once. Users' own dynamic providers run in it too."""
    traceback.format_exc = _without_our_frames(traceback.format_exc)
    threading.Thread(target=_exit_with_engine, daemon=True).start()


def _without_our_frames(format_exc: Callable[..., str]) -> Callable[..., str]:
    """Returns a `format_exc` that gives only the message of a GpufleetError, and any other error as before.

    Pulumi shows the user `format_exc()` of whatever a provider raises, and has no other way to fail a step.
    """

    def format_ours(*args: Any, **kwargs: Any) -> str:
        if isinstance(error := sys.exc_info()[1], GpufleetError):
            return "".join(traceback.format_exception_only(GpufleetError(str(error))))
        return format_exc(*args, **kwargs)

    return format_ours


def _exit_with_engine() -> None:
    """Ends the process when the engine dies, after which no provider's result can be recorded.

    A provider that outlived a killed engine would go on buying, or terminate what the next `up` adopts.
    """
    if hasattr(select, "poll"):
        watcher = select.poll()
        watcher.register(sys.stdout.fileno(), 0)  # wakes only when the engine's end of the pipe closes
        watcher.poll()
        os._exit(1)
