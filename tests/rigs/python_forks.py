"""Servers that have imported what Pulumi's programs and providers need, and fork one for each operation.

Imports take half of those processes' time. A fork has the arguments, variables, folder, streams and process
group of the client that Pulumi started in its place, and ends with it. Run as a script, this is that client.
"""

import _socket  # `socket` would double the client's start
import marshal
import os
import sys

_STREAMS = (0, 1, 2)
_IMPORTED = (
    "paramiko",
    "botocore.session",
    "semver",
    "gpufleet.clouds.aws.adapter",
    "pulumi_gpufleet.stack_config",
)
# How the names of the largest stored records end. Any other's schema is built by the fork that needs it.
_STORED = ("Args", "Result", "Plan", "Remembered", "MayBeOff", "DesiredState", "HostReport")


def ask_for_fork(address, arguments):
    """Has the server at `address` run these arguments of Python's, and returns their exit status."""
    server = _socket.socket(_socket.AF_UNIX)
    server.connect(address)
    streams = b"".join(number.to_bytes(4, sys.byteorder) for number in _STREAMS)
    server.sendmsg([b"\0"], [(_socket.SOL_SOCKET, _socket.SCM_RIGHTS, streams)])
    server.sendall(marshal.dumps((arguments, dict(os.environ), os.getcwd(), os.getpgrp())))
    return (server.recv(1) or b"\1")[0]


def serve(listener_fd):
    """Serves until its input ends. It returns only in a fork, with the arguments that this is to run."""
    import select
    import signal
    import socket

    _warm_up()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    with socket.socket(fileno=listener_fd) as listener:
        while 0 not in select.select([0, listener], [], [])[0]:
            client, _ = listener.accept()
            if not os.fork():
                break
            client.close()
        else:
            os._exit(0)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    if not (fork := os.fork()):
        with client, client.makefile("rb") as request:
            streams = socket.recv_fds(client, 1, len(_STREAMS))[1]
            return _become(streams, *marshal.load(request))
    # The client sends nothing after its request, so only its end can wake us.
    watcher = select.poll()
    watcher.register(client, 0)
    watcher.register(os.pidfd_open(fork), select.POLLIN)
    try:
        watcher.poll()
        os.kill(fork, signal.SIGKILL)
        status = os.waitstatus_to_exitcode(os.waitpid(fork, 0)[1])
        client.send(bytes([status if status >= 0 else 128 - status]))
    finally:
        os._exit(0)


def _warm_up():
    """Imports what every operation does, and builds the schemas of the records that they store."""
    import dataclasses
    import gc
    import importlib
    import pkgutil
    import threading

    import pulumi

    from gpufleet import resources
    from gpufleet.model import codec
    from gpufleet.spec import parse_stack

    open_files = os.listdir("/proc/self/fd")
    for name in _IMPORTED:
        importlib.import_module(name)
    pulumi.log.debug = lambda *_, **__: None  # each is a call to the engine, which shows none of them
    parse_stack({"fleets": {"a": {"local": True}}, "jobs": {"a": {"commands": ["true"]}}}, "/")
    for module in pkgutil.iter_modules(resources.__path__, "gpufleet.resources."):
        for name, value in vars(importlib.import_module(module.name)).items():
            if dataclasses.is_dataclass(value) and name.endswith(_STORED):
                codec._adapter(value)
    assert os.listdir("/proc/self/fd") == open_files and threading.active_count() == 1, "forks would share it"
    gc.freeze()


def _become(streams, arguments, variables, folder, group):
    import tempfile

    from gpufleet.resources.support import base

    for number, stream in zip(_STREAMS, streams, strict=True):
        os.dup2(stream, number)
        os.close(stream)
    os.setpgid(0, group)
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(variables)
    tempfile.tempdir = None
    sys.argv[:] = arguments[1:] if arguments[0] == "-m" else arguments  # as the module will see them
    base.Provider.session = base.new_session()
    return arguments


if __name__ == "__main__":
    os._exit(ask_for_fork(sys.argv[1], sys.argv[2:]))
