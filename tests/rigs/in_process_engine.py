"""A stand-in for Pulumi's engine that runs any program and its dynamic providers in this process.

It follows the engine, not our code, and tests/engine/test_both_engines.py compares the two:

- `check` gets the last checked inputs, and what it returns is stored even when nothing changes.
- A preview's creates and updates answer with their checked inputs, so all else is unknown.
- A step is recorded only after it has run, and a failed step stops the run.
- Creates come before deletes, and those with the longest chains of dependencies are deleted first.
- A component keeps its outputs until it registers others, or is replaced. It may register them once in an
  operation, and `getResource` reads them.
- An error that is only logged fails nothing.
- Providers get numbers as floats and secrets in the clear. An output is secret if the same input is.

It takes one step at a time, as `--parallel 1` does. It has no `--target`, no plugins, no resource options but
`parent` and `depends_on`, and calls no provider's `configure`.
"""

import asyncio
import base64
import contextvars
import functools
import json
import pickle
import re
import sys
import traceback
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, field, replace
from unittest.mock import patch

import dill
import pulumi
from google.protobuf.json_format import MessageToDict
from pulumi.dynamic import dynamic
from pulumi.dynamic.dynamic import serialize_provider
from pulumi.runtime import rpc
from pulumi.runtime.mocks import MockMonitor
from pulumi.runtime.proto import engine_pb2
from pulumi.runtime.proto.resource_pb2 import RegisterResourceResponse, ResourceInvokeResponse
from pulumi.runtime.proto.source_pb2 import StackTrace

from gpufleet.errors import GpufleetError

ROOT_TYPE = "pulumi:pulumi:Stack"


@dataclass(frozen=True, eq=False)
class Record:
    """One resource in the state. A secret in its props is wrapped, as on the wire."""

    urn: str
    needs: frozenset  # its parent and dependencies
    custom: bool
    inputs: dict
    outputs: dict = field(default_factory=dict)
    id: str = ""
    replaced: bool = False  # its successor exists, and it awaits its delete
    deleted: bool = False  # it is gone, and awaits its successor

    @property
    def type(self):
        return self.urn.split("::")[2].rpartition("$")[2]

    @property
    def name(self):
        return f"{self.type.rpartition(':')[2]} {self.urn.split('::', 3)[3]}"


class _Stopped(Exception):
    """The operation has failed or was killed."""


class Operation:
    """One command on `records`, which it changes as it goes. It writes what a user sees to standard error.

    Each provider gets `session`. `random` orders independent deletes. While
    `is_killed()` holds, nothing starts and nothing is recorded.
    """

    def __init__(self, records, *, preview, to_replace, session, random, is_killed):
        self.records = list(records)
        self.failed = False
        self.events = []  # one before each step, as in `--event-log`
        self.applied = []  # the steps that have run, like "create Shim pool-0"
        self._preview, self._to_replace = preview, to_replace
        self._session, self._random, self._is_killed = session, random, is_killed
        self._registered, self._completed = set(), set()

    def update(self, program, project, stack, config, secret_keys):
        """Runs `program()`, and deletes what it did not register."""

        async def run():
            monitor = _Monitor(self)
            settings = pulumi.runtime.Settings(project, stack, monitor, monitor, dry_run=self._preview)
            pulumi.runtime.configure(settings)
            pulumi.runtime.set_all_config(config, secret_keys)
            await pulumi.runtime.run_in_stack(program)

        try:
            contextvars.Context().run(_run_to_end, run())
        except Exception as error:
            if not self.failed:  # after a failed step, the engine no longer listens to the program
                self.fail(error if isinstance(error, pulumi.RunError) else traceback.format_exc())
        self.delete_unregistered()

    def delete_unregistered(self):
        unwanted, rounds = [r for r in self.records if r.replaced or r.urn not in self._registered], []
        while left := {record.urn for record in unwanted}:
            rounds.append([record for record in unwanted if left.isdisjoint(record.needs)])
            unwanted = [record for record in unwanted if not left.isdisjoint(record.needs)]
        with suppress(_Stopped):
            for records in reversed(rounds):
                for record in self._random.sample(records, len(records)):
                    if record.custom and not record.deleted:
                        self._delete("delete-replaced" if record.replaced else "delete", record)
                    self._store(record)

    def refresh(self):
        with suppress(_Stopped):
            for old in [record for record in self.records if record.custom and not record.deleted]:
                read = self._call(old.outputs, "read", old.id, old.outputs)
                if not read.id:
                    self._store(old)
                    continue
                inputs = old.inputs if read.inputs is None else _received(read.inputs, old.inputs)
                new = replace(old, id=read.id, inputs=inputs, outputs=_received(read.outs, old.outputs))
                self._call(old.inputs, "diff", new.id, new.outputs, old.inputs)  # only to show the drift
                self._store(old, new)

    def fail(self, message):
        self.failed = True
        print(f"error: {message}", file=sys.stderr)

    def register(self, goal):
        """Brings one resource to its goal, and returns its record."""
        if goal.urn in self._registered:
            self._stop(f"Duplicate resource URN '{goal.urn}'")
        self._registered.add(goal.urn)
        old = self._current(goal.urn)
        forced = any(_matches(pattern, goal.urn) for pattern in self._to_replace)
        if not goal.custom:
            return self._store(old, replace(goal, outputs=old.outputs if old and not forced else {}))
        if not old:
            return self._store(None, self._create("create", self._checked(goal, {})))
        if forced:
            return self._replace(old, self._checked(goal, {}), delete_first=False)

        new = replace(self._checked(goal, old.inputs), id=old.id)
        diff = self._call(new.inputs, "diff", old.id, old.outputs, new.inputs)
        changes = old.inputs != new.inputs if diff.changes is None else diff.changes
        if old.deleted or (changes and diff.replaces):
            return self._replace(old, self._checked(goal, {}), diff.delete_before_replace)
        return self._store(old, self._update(old, new) if changes else replace(new, outputs=old.outputs))

    def register_outputs(self, urn, outputs):
        self._go_on()
        if urn in self._completed or urn not in self._registered:
            self._stop(f"cannot complete a resource '{urn}' whose registration isn't pending")
        self._completed.add(urn)
        old = self._current(urn)
        self._store(old, replace(old, outputs=outputs))

    def get_resource(self, urn):
        """Returns the record of a resource that this operation has registered."""
        self._go_on()
        if urn not in self._registered:
            self._stop(f"unknown resource {urn}")
        return self._current(urn)

    def _current(self, urn):
        return next((record for record in self.records if record.urn == urn and not record.replaced), None)

    def _checked(self, goal, olds):
        result = self._call(goal.inputs, "check", olds, goal.inputs)
        if result.failures:
            self._stop("\n".join(f"{goal.name} has a problem: {item.reason}" for item in result.failures))
        return replace(goal, inputs=_received(result.inputs, goal.inputs))

    def _replace(self, old, new, delete_first):
        if delete_first and not old.deleted:
            self._delete("delete-replaced", old)
            old = self._store(old, replace(old, deleted=True))
        if old.deleted:
            self._announce("replace", new)
            return self._store(old, self._create("create-replacement", new))
        new = self._create("create-replacement", new)
        self._announce("replace", new)
        return self._store(old, replace(old, replaced=True), new)

    def _create(self, op, new):
        made = self._step(op, new, "create", new.inputs)
        if self._preview:
            return replace(new, outputs=new.inputs)
        return replace(new, id=made.id, outputs=_received(made.outs, new.inputs))

    def _update(self, old, new):
        updated = self._step("update", new, "update", old.id, old.outputs, new.inputs)
        return replace(new, outputs=new.inputs if self._preview else _received(updated.outs, new.inputs))

    def _delete(self, op, old):
        self._step(op, old, "delete", old.id, old.outputs)

    def _step(self, op, record, method, *args):
        self._announce(op, record)
        if self._preview:
            return None
        result = self._call(record.inputs, method, *args)
        self.applied.append(f"{method} {record.name}")
        return result

    def _announce(self, op, record):
        self._go_on()
        metadata = {"op": op, "type": record.type, "urn": record.urn}
        self.events.append({"resourcePreEvent": {"metadata": metadata}})

    def _call(self, props, method, *args):
        self._go_on()
        provider = dill.loads(base64.b64decode(rpc.unwrap_rpc_secret(props["__provider"])))
        provider.session = self._session
        try:
            return getattr(provider, method)(*map(_sent, args))
        except GpufleetError as error:  # our providers' `configure` has it shown without a traceback
            self._stop(error)
        except Exception:
            self._stop(traceback.format_exc())

    def _store(self, old, *new):
        """Puts the new records in the place of `old`, and returns the last."""
        self._go_on()
        self.records = [*(record for record in self.records if record is not old), *new]
        return new[-1] if new else None

    def _go_on(self):
        if self.failed:
            raise _Stopped
        if self._is_killed():
            self._stop("the engine was killed")

    def _stop(self, message):
        self.fail(message)
        raise _Stopped


class _Monitor(MockMonitor):
    """The services that the engine gives a program."""

    def __init__(self, operation):
        super().__init__(None)
        self._operation = operation

    def RegisterResource(self, request):
        lineage = request.parent and request.parent.split("::")[2]
        kind = request.type if lineage in ("", ROOT_TYPE) else f"{lineage}${request.type}"
        urn = f"urn:pulumi:{pulumi.get_stack()}::{pulumi.get_project()}::{kind}::{request.name}"
        needs = frozenset([request.parent, *request.dependencies])
        record = self._operation.register(Record(urn, needs, request.custom, MessageToDict(request.object)))
        response = RegisterResourceResponse(urn=urn, id=record.id)
        response.object.update(record.outputs if record.custom else {})
        return response

    def RegisterResourceOutputs(self, request):
        self._operation.register_outputs(request.urn, MessageToDict(request.outputs))

    def Invoke(self, request):
        assert request.tok == "pulumi:pulumi:getResource", request.tok
        record = self._operation.get_resource(request.args["urn"])
        response = ResourceInvokeResponse()
        getattr(response, "return").update({"urn": record.urn, "id": record.id, "state": record.outputs})
        return response

    def Log(self, request):
        if request.severity != engine_pb2.DEBUG:
            prefix = {engine_pb2.ERROR: "error: ", engine_pb2.WARNING: "warning: "}.get(request.severity, "")
            print(prefix + request.message, file=sys.stderr)


class _OneThread(asyncio.SelectorEventLoop):
    """Makes the SDK's calls to the engine at once, so that steps come in the program's order."""

    def run_in_executor(self, executor, function, *args):
        async def call():
            return function(*args)

        return self.create_task(call())

    def call_exception_handler(self, context):
        """Ignores the errors of outputs that hung on a failure, which nobody reads."""


def _run_to_end(program):
    with closing(_OneThread()) as loop, _sdk_for_one_run():
        try:
            loop.run_until_complete(program)
        finally:
            while tasks := asyncio.all_tasks(loop):
                for task in tasks:
                    task.cancel()
                loop.run_until_complete(asyncio.wait(tasks))


@contextmanager
def _sdk_for_one_run():
    """Undoes the SDK's wrapping of pickle for each resource, and spares it work that nobody would see."""
    with (
        patch.object(pickle._Pickler, "_batch_setitems", pickle._Pickler._batch_setitems),
        patch("pulumi.runtime.resource._get_stack_trace", StackTrace, create=True),
        patch.object(pulumi.log, "debug", lambda *_, **__: None),
        patch.object(dynamic, "serialize_provider", _serialized),
    ):
        yield


def _serialized(provider):
    """Returns a provider's pickle. Ours have no state, so each of their classes has just one."""
    is_ours = type(provider).__module__.startswith("gpufleet.") and not vars(provider)
    return _serialized_instance(type(provider)) if is_ours else serialize_provider(provider)


@functools.cache
def _serialized_instance(kind):
    return serialize_provider(kind())


def _matches(pattern, urn):
    parts = (re.escape(part).replace(r"\*", "[^:]*") for part in pattern.split("**"))
    return re.fullmatch(".*".join(parts), urn)


def _sent(value):
    """Returns a value as a provider gets it."""
    if isinstance(value, str):  # most props are long texts, which JSON would only copy
        return value
    if isinstance(value, dict):
        return rpc.unwrap_rpc_secret({key: _sent(item) for key, item in value.items()})
    return json.loads(json.dumps(value), parse_int=float, object_hook=rpc.unwrap_rpc_secret)


def _received(answer, given):
    """Returns a provider's answer as the engine keeps it."""
    kept = {key: value for key, value in _sent(answer or {}).items() if value is not None}
    return {**_with_secrets_of(given, kept), "__provider": given["__provider"]}


def _with_secrets_of(given, value):
    if rpc.is_rpc_secret(given):
        return rpc.wrap_rpc_secret(value)
    if isinstance(given, dict) and isinstance(value, dict):
        return {key: _with_secrets_of(given.get(key), item) for key, item in value.items()}
    return rpc.wrap_rpc_secret(value) if isinstance(given, list) and _sent(given) != given else value
