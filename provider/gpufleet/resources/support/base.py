"""What all our dynamic resources share: the form of their props, and how they fail.

Props are `format`, `args`, `keys` and `payload` (both secret), `decision` (what `check` adds) and `result`
(what `create` and `update` add). Each is a record as JSON text, so no number turns into a float on the way.
"""

import base64
import os
import select
import sys
import threading
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, Generic, TypeVar

import pulumi
from pulumi import dynamic

from gpufleet.errors import GpufleetError
from gpufleet.model.access import Keyring
from gpufleet.model.codec import decode, encode
from gpufleet.resources.support.start_up import collect_less

FORMAT = 1
# The engine writes the whole state at every step, so a large fleet's records would cost time quadratically.
PACK_ABOVE = 16_384
PACKED = "zlib:"

A = TypeVar("A")
T = TypeVar("T")


def pack(record: Any, kind: Any = None) -> str:
    text = encode(record, kind)
    return (
        PACKED + base64.b64encode(zlib.compress(text.encode())).decode() if len(text) > PACK_ABOVE else text
    )


def unpack(text: str, kind: type[T]) -> T:
    return decode(
        zlib.decompress(base64.b64decode(text[len(PACKED) :])) if text.startswith(PACKED) else text, kind
    )


class Props(Generic[A]):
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


class Provider(dynamic.ResourceProvider, Generic[A]):
    """Subclasses hold no state: Pulumi stores them by module and class name."""

    serialize_as_secret_always = False
    args_type: type[A]
    delete_first: ClassVar[bool] = False

    def decide(self, old: Props[A] | None, new: Props[A]) -> dict[str, str]:
        """Props to add in `check`. `old` is the last run's checked inputs, even if it changed nothing."""
        return {}

    def is_other(self, old: Props[A], new: Props[A]) -> bool:
        """Whether `new` is another thing, and so a replacement."""
        return False

    def has_work(self, old: Props[A], new: Props[A]) -> bool:
        return old.args != new.args or old.keys != new.keys

    def apply(self, old: Props[A] | None, new: Props[A]) -> str | None:
        """Create or update, and return the result."""
        return None

    def remove(self, old: Props[A]) -> None:
        """Succeeds on what is gone."""

    def refresh(self, old: Props[A]) -> dict[str, str] | None:
        """Outputs to change, or None if the thing no longer exists."""
        return {}

    def configure(self, req: dynamic.ConfigureRequest) -> None:
        collect_less()
        threading.Thread(target=_exit_with_engine, daemon=True).start()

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
        with _one_message():
            old, new = self._props(_olds), self._props(_news)
            if self.is_other(old, new):
                return dynamic.DiffResult(True, ["args"], delete_before_replace=self.delete_first)
            return dynamic.DiffResult(self.has_work(old, new))

    def create(self, props: dict[str, Any]) -> dynamic.CreateResult:
        with _one_message():
            result = self.apply(None, self._props(props))
        return dynamic.CreateResult(
            type(self).__name__.removesuffix("Provider").lower(), {**props, "result": result}
        )

    def update(self, _id: str, _olds: dict[str, Any], _news: dict[str, Any]) -> dynamic.UpdateResult:
        with _one_message():
            return dynamic.UpdateResult(
                {**_news, "result": self.apply(self._props(_olds), self._props(_news))}
            )

    def delete(self, _id: str, _props: dict[str, Any]) -> None:
        with _one_message():
            self.remove(self._props(_props))

    def read(self, id_: str, props: dict[str, Any]) -> dynamic.ReadResult:
        with _one_message():
            changes = self.refresh(self._props(props))
        return (
            dynamic.ReadResult("", {}) if changes is None else dynamic.ReadResult(id_, {**props, **changes})
        )

    def _props(self, raw: Mapping[str, Any]) -> Props[A]:
        return Props(raw, self.args_type)


class Resource(dynamic.Resource):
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
        """`check` writes to `decision_file`, since outputs go stale when there is nothing to do."""
        props: dict[str, Any] = {"format": FORMAT, "args": pack(args), "result": None}
        if keys:
            props["keys"] = pulumi.Output.secret(encode(dict(sorted(keys.items())), Keyring))
        if payload is not None:
            props["payload"] = pulumi.Output.secret(payload)
        if decision_file:
            props |= {"decision_file": str(decision_file), "decision": None}
        super().__init__(self.provider_type(), name, props, opts)


def log(text: str) -> None:
    """The engine shows a provider's standard error as it comes."""
    sys.stderr.write(text + "\n")
    sys.stderr.flush()


@contextmanager
def _one_message() -> Iterator[None]:
    try:
        yield
    except GpufleetError as error:
        sys.tracebacklimit = 0  # the provider host prints a traceback for whatever is raised
        raise GpufleetError(str(error)) from None


def _exit_with_engine() -> None:
    """A provider that outlived a killed engine would go on buying, or end what the next run adopts."""
    if hasattr(select, "poll"):
        watcher = select.poll()
        watcher.register(sys.stdout.fileno(), 0)  # wakes only when the engine's end of the pipe closes
        watcher.poll()
        os._exit(1)
