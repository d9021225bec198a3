"""A stand-in for Pulumi's engine that runs the real program and the real providers in this process.

It has the rules on which recovery from a crash depends: `check` gets the last checked inputs, a step is
recorded only after it has run, a failed step stops the run, creates come before deletes, and deletes follow
dependencies. It has no preview, and takes one step at a time.
"""

import asyncio
import base64
import contextvars
import threading
from dataclasses import dataclass, replace

import dill
import pulumi
from google.protobuf.json_format import MessageToDict
from pulumi.runtime import rpc
from pulumi.runtime.mocks import MockMonitor
from pulumi.runtime.proto.resource_pb2 import RegisterResourceResponse
from pulumi.runtime.settings import SETTINGS
from pulumi.runtime.stack import wait_for_rpcs

from gpufleet.errors import GpufleetError
from pulumi_gpufleet import Deployment


@dataclass(frozen=True, eq=False)
class Record:
    urn: str
    inputs: dict
    outputs: dict
    needs: frozenset

    @property
    def name(self):
        kind, name = self.urn.split("::")[2:]
        return f"{kind.rpartition(':')[2]} {name}"


class SmallEngine:
    """`up` and `destroy` return the error that ended them, or None. `random` orders independent deletes."""

    def __init__(self, config, random, new_session):
        self.config, self._random, self._new_session = config, random, new_session
        self.state = []
        self.steps = []  # of the last operation, like "create Job gpufleet-train"
        self.is_killed = lambda: False  # while it holds, nothing starts and nothing is recorded

    def up(self):
        return self._operate(lambda monitor: asyncio.run(self._program(monitor)))

    def destroy(self):
        return self._operate(lambda monitor: None)

    def _operate(self, program):
        self._session = self._new_session()  # a new provider process knows nothing of the last one
        self.steps, self._error, self._wanted = [], None, set()
        try:
            contextvars.Context().run(program, _Monitor(self))
            self._delete_unwanted()
        except (GpufleetError, pulumi.RunError) as error:
            self._error = self._error or error
        except Exception:
            if self._error is None:  # after a failed step, the engine no longer listens to the program
                raise
        return self._error and str(self._error)

    async def _program(self, monitor):
        # After a failed step, nobody reads the errors of the outputs that hung on it.
        asyncio.get_running_loop().set_exception_handler(lambda *_: None)
        SETTINGS.outputs = set()  # all runs would share it, with what a failed one left
        pulumi.runtime.set_mocks(None, "mine", "dev", preview=False, monitor=monitor)
        Deployment("gpufleet", self.config)
        await wait_for_rpcs()

    def register(self, urn, news, needs):
        """Returns the resource's outputs."""
        try:
            self._go_on()
            record = self._converge(urn, news, needs)
        except GpufleetError as error:
            self._error = self._error or error
            raise
        self._wanted.add(record)
        return record.outputs

    def _converge(self, urn, news, needs):
        provider = self._provider(news)
        old = next((record for record in reversed(self.state) if record.urn == urn), None)
        new = Record(urn, _checked(provider, old.inputs if old else {}, news), {}, needs)
        diff = old and provider.diff("id", old.outputs, new.inputs)
        if old and not diff.changes:
            return self._record(old, replace(new, outputs=old.outputs))
        if old and not diff.replaces:
            outputs = self._step("update", new, lambda: provider.update("id", old.outputs, new.inputs).outs)
            return self._record(old, replace(new, outputs=outputs))
        if old:
            new = replace(new, inputs=_checked(provider, {}, news))
            if diff.delete_before_replace:
                self._delete(old)
        outputs = self._step("create", new, lambda: provider.create(new.inputs).outs)
        return self._record(None, replace(new, outputs=outputs))

    def _provider(self, props):
        provider = dill.loads(base64.b64decode(props["__provider"]))
        provider.session = self._session
        return provider

    def _delete_unwanted(self):
        while unwanted := [record for record in self.state if record not in self._wanted]:
            needed = {urn for record in unwanted for urn in record.needs}
            self._delete(self._random.choice([record for record in unwanted if record.urn not in needed]))

    def _delete(self, record):
        self._step("delete", record, lambda: self._provider(record.outputs).delete("id", record.outputs))
        self.state.remove(record)

    def _step(self, op, record, call):
        self._go_on()
        result = call()
        self.steps.append(f"{op} {record.name}")
        self._go_on()
        return result

    def _record(self, old, new):
        self._go_on()
        self.state = [*(record for record in self.state if record is not old), new]
        return new

    def _go_on(self):
        if self._error or self.is_killed():
            raise GpufleetError("the run has ended")


class _Monitor(MockMonitor):
    def __init__(self, engine):
        super().__init__(None)
        self._engine, self._lock = engine, threading.Lock()

    def RegisterResource(self, request):
        response = RegisterResourceResponse(urn=self.make_urn(request.parent, request.type, request.name))
        if request.custom:
            news = {key: rpc.unwrap_rpc_secret(value) for key, value in MessageToDict(request.object).items()}
            with self._lock:
                outputs = self._engine.register(response.urn, news, frozenset(request.dependencies))
            response.id = "id"
            response.object.update(outputs)
        return response


def _checked(provider, olds, news):
    result = provider.check(olds, news)
    if result.failures:
        raise GpufleetError(result.failures[0].reason)
    return result.inputs
