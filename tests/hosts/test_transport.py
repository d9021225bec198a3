"""One contract for this machine, an SSH host, and a host behind a jump by each client."""

import os
import select
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace
from io import BytesIO

import pytest

from gpufleet.hosts.connect import open_transport
from gpufleet.hosts.errors import HostError, Unreachable
from gpufleet.hosts.transport import Completed, LocalTransport
from gpufleet.model.access import Route
from tests.rigs.sshd import SshHost, free_port


@pytest.fixture(scope="module", params=["local", "ssh", "jump", "openssh"])
def transport(request, tmp_path_factory):
    with SshHost(tmp_path_factory.mktemp("host")) as host:
        hop = host.hop(host_key=host.host_key)
        routes = {"local": Route(), "ssh": Route(hop), "jump": Route(hop, hop)}
        route = routes.get(request.param) or Route(replace(hop, client="openssh"), hop)
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("HOME", str(host.folder))
            transport = open_transport(route, host.keyring, 30)
        with transport:
            yield transport


def test_status_and_both_outputs_come_back(transport):
    assert transport.run(["sh", "-c", "cat; echo oh >&2; exit 3"], b"in") == Completed(3, b"in", b"oh\n")


def test_arguments_stay_text(transport):
    words = ["$(echo x)", "`echo x`", "a; echo b", "it's", '"', "*", "~", "", "two\nlines", "é", "\\"]
    assert transport.run(["printf", "%s\\0", *words]).stdout.decode().split("\0")[:-1] == words


@pytest.mark.parametrize("program", ["no-such-program", "A=b"])
def test_a_missing_program_gives_127(transport, program):
    done = transport.run([program])
    assert done.status == 127
    assert program.encode() in done.stderr


@pytest.mark.slow
def test_input_and_outputs_larger_than_every_buffer_do_not_deadlock(transport):
    data = os.urandom(3 << 20)
    done = transport.run(["sh", "-c", f"head -c {len(data)} /dev/zero >&2; cat"], BytesIO(data))
    assert done == Completed(0, data, bytes(len(data)))


def test_a_command_may_leave_its_input_unread(transport):
    assert transport.run(["echo", "done"], bytes(8 << 20)) == Completed(0, b"done\n", b"")


@pytest.mark.parametrize(
    "script", ["exec sleep 60", "exec sleep 60 >&- 2>&-", "while echo; do sleep 0.01; done"]
)
def test_a_timeout_names_the_host_and_leaves_the_transport_usable(transport, script):
    with pytest.raises(Unreachable, match=f"{transport.name}: `sh` did not finish in 0.1 s"):
        transport.run(["sh", "-c", script], timeout=0.1)
    assert transport.run(["true"]).status == 0


def test_a_stream_gives_output_before_the_end_and_can_be_left(transport):
    with closing(transport.stream(["sh", "-c", "echo first; exec sleep 600"])) as chunks:
        assert next(chunks) == b"first\n"


def test_a_failed_stream_ends_with_what_the_command_said(transport):
    with pytest.raises(HostError, match=r"status 2\. no such job"):
        list(transport.stream(["sh", "-c", "echo no such job >&2; exit 2"]))


def test_threads_share_a_transport(transport):
    words = [b"%d" % number for number in range(24)]
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda word: transport.run(["cat"], word).stdout, words)) == words


def test_a_tunnel_works_like_a_socket(transport):
    with socket.create_server(("127.0.0.1", 0)) as server:
        tunnel = transport.open_tunnel(*server.getsockname())
        with closing(tunnel), server.accept()[0] as peer:
            tunnel.sendall(b"ping")
            tunnel.shutdown(socket.SHUT_WR)
            peer.sendall(peer.recv(100, socket.MSG_WAITALL).upper())
            assert select.select([tunnel], [], [], 30)[0]
            assert tunnel.recv(100) == b"PING"


def test_a_tunnel_to_a_closed_port_names_it(transport):
    port = free_port()
    with pytest.raises(Unreachable, match=f"127.0.0.1:{port}"):
        transport.open_tunnel("127.0.0.1", port)


def test_local_variables_are_laid_over_the_environment():
    done = LocalTransport({"A": "b"}).run(["printenv", "A", "PATH"])
    assert done.stdout.decode().splitlines() == ["b", os.environ["PATH"]]
