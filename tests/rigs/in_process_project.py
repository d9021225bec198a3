"""A user's project on the in-process engine, where an operation costs a small part of a real one."""

import argparse
import functools
import gc
import hashlib
import io
import json
import logging
import os
import runpy
import sys
import time
from contextlib import ExitStack, closing, contextmanager, redirect_stderr
from random import Random
from unittest.mock import patch

from pulumi.runtime import rpc

from gpufleet.clouds.registry import connect
from gpufleet.hosts.connect import open_transport
from gpufleet.resources.support.session import Session
from pulumi_gpufleet.cli.support.state import State
from pulumi_gpufleet.wiring import digests
from tests.rigs.engine import NAME, PROGRAM, STACK, BaseProject, Outcome
from tests.rigs.in_process_engine import Operation
from tests.rigs.reuse import reusing_aws_clients, reusing_records, reusing_rsa_keys

# A filter for pytest. The warning comes when garbage is collected, which may be in a later test.
LEFT_BY_FAILED_PROGRAMS = "ignore:coroutine .*constant' was never awaited"

_FLAGS = argparse.ArgumentParser("pulumi", allow_abbrev=False)
_FLAGS.add_argument("--replace", action="append", default=[])
_FLAGS.add_argument("--refresh", action="store_true")
_FLAGS.add_argument("--expect-no-changes", action="store_true")


class SkippingClock:
    """Runs as the real one does, but `sleep` moves it on at once, and calls `on_sleep`."""

    def __init__(self, on_sleep=lambda: None):
        self._skipped, self._on_sleep = 0.0, on_sleep

    def now(self):
        return time.time() + self._skipped

    def sleep(self, seconds):
        self._skipped += seconds
        self._on_sleep()


class InProcessProject(BaseProject):
    """Does what `Project` does, but for its commands. Waiting takes no time.

    `connect` takes the place of the clouds' SDKs and `open_transport` that of SSH, and `random` orders
    independent deletes. To cut an operation short, set `is_killed`: while it returns true, nothing starts and
    nothing is recorded.
    """

    def __init__(
        self,
        folder,
        config=None,
        *,
        env=None,
        program=PROGRAM,
        clock=None,
        connect=connect,
        open_transport=open_transport,
        random=None,
    ):
        super().__init__(folder, config, env, program)
        self.clock, self._random = clock or SkippingClock(), random or Random(0)
        self._connect, self._open_transport = connect, open_transport
        self.is_killed = lambda: False
        self.records = []
        self.applied = []  # the last operation's steps as they end, like "create Shim pool-0"
        self._plaintexts = {}

    @property
    def state(self):
        resources = [
            {"urn": record.urn, "type": record.type, "inputs": record.inputs, "outputs": record.outputs}
            for record in self.records
        ]
        return json.loads(json.dumps(resources), object_hook=_encrypted, parse_float=_number)

    @property
    def deployed(self):
        """What the CLI reads from the state."""

        def exported(value):
            return {"plaintext": json.dumps(value["value"])} if rpc.is_rpc_secret(value) else value

        resources = [
            {"urn": r.urn, "type": r.type, "inputs": r.inputs, "outputs": r.outputs} for r in self.records
        ]
        return State({"resources": json.loads(json.dumps(resources), object_hook=exported)}).deployed

    def pass_time(self, seconds):
        self.clock.sleep(seconds)

    def set_secret(self, path, value):
        *parents, key = path.split(".")
        section = functools.reduce(lambda outer, name: outer.setdefault(name, {}), parents, self.config)
        section[key] = {"secure": _digest(value)}
        self._plaintexts[_digest(value)] = value

    def write_config(self):
        self.stack_file.write_text(json.dumps({"config": self._stack_config()}))

    def _operate(self, command, *flags):
        options, preview = _FLAGS.parse_args(flags), command == "preview"
        self.write_config()
        config, secret_keys = self._config_for_program()
        session = Session(self.clock, self._connect, self._open_transport)
        with self._as_a_process(config) as text, closing(session.holds):
            operation = Operation(
                self.records,
                preview=preview,
                to_replace=options.replace,
                session=session,
                random=self._random,
                is_killed=self.is_killed,
            )
            self.applied = operation.applied
            if command == "refresh" or options.refresh:
                operation.refresh()
            if command == "destroy":
                operation.delete_unregistered()
            elif command != "refresh":
                operation.update(self._run_program, NAME, STACK, config, secret_keys)
            if options.expect_no_changes and operation.events:
                operation.fail("no changes were expected but changes were proposed")
        if not preview:
            self.records = operation.records
        return Outcome(int(operation.failed), text.getvalue(), operation.events)

    def _run_program(self):
        runpy.run_path(str(self.root / "__main__.py"), run_name="__main__")

    def _config_for_program(self):
        """Returns each key's text, with maps as sorted JSON, and the keys that hold a secret."""
        config, secret_keys = {}, []
        for key, written in self._stack_config().items():
            value = json.loads(json.dumps(written), object_hook=self._decrypted)
            config[key] = value if isinstance(value, str) else json.dumps(value, sort_keys=True)
            secret_keys += [key] * (value != written)
        return config, secret_keys

    def _decrypted(self, value):
        return self._plaintexts[value["secure"]] if value.keys() == {"secure"} else value

    @contextmanager
    def _as_a_process(self, config):
        """Gives the program and providers the project's folder and variables, and collects what they say."""
        # Without no_proxy, an SDK searches all variables for a proxy at every call.
        env = {**self.env, "PULUMI_CONFIG": json.dumps(config), "no_proxy": "127.0.0.1"}
        with ExitStack() as stack:
            stack.enter_context(patch.dict(os.environ, env, clear=True))
            stack.enter_context(reusing_rsa_keys())
            stack.enter_context(reusing_aws_clients())
            stack.enter_context(reusing_records())
            stack.enter_context(patch.object(digests, "sys", _program_sys()))
            stack.enter_context(patch.object(logging.getLogger("gpufleet"), "handlers", [logging.lastResort]))
            stack.callback(os.chdir, os.getcwd())
            os.chdir(self.root)
            stack.callback(gc.enable)
            gc.disable()  # one search afterwards costs less than many meanwhile
            yield stack.enter_context(redirect_stderr(io.StringIO()))


@functools.cache
def _program_sys():
    """Returns a `sys` without the thousands of modules that the tests loaded before their first operation."""
    of_tests = frozenset(sys.modules)

    class Sys:
        @property
        def modules(self):
            return {name: sys.modules.get(name) for name in set(sys.modules) - of_tests}

    return Sys()


def _digest(value):
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()


def _encrypted(value):
    return {"ciphertext": _digest(value)} if rpc.is_rpc_secret(value) else value


def _number(text):
    """Returns a number as a checkpoint writes it, with no point if it is whole."""
    return int(number) if (number := float(text)).is_integer() else number
