"""The one private part of paramiko that we use. Run these first when a new paramiko breaks something."""

import getpass
import socket
from contextlib import closing

import paramiko
import pytest

from gpufleet.hosts.ssh.channels import open_channel, request_exec

CHANGED = f"paramiko {paramiko.__version__} has changed what gpufleet/hosts/ssh/channels.py relies on"
EOF, CLOSE, REQUEST = 96, 97, 98


@pytest.fixture
def sent():
    """The numbers of the messages that have left for the host."""
    return []


@pytest.fixture
def transport(host, sent):
    class Recorder(paramiko.Packetizer):
        def send_message(self, message):
            sent.append(message.asbytes()[0])
            super().send_message(message)

    link = socket.create_connection((host.address, host.port))
    with closing(paramiko.Transport(link, packetizer_class=Recorder)) as transport:
        transport.connect(username=getpass.getuser(), pkey=paramiko.Ed25519Key(filename=host.key_file))
        yield transport


def test_paramiko_still_has_the_private_method():
    assert callable(getattr(paramiko.Transport, "_send_user_message", None)), CHANGED


def test_nothing_follows_the_close_of_a_channel(transport, sent):
    channel = open_channel(transport, transport.close, 30)
    sent.clear()
    request_exec(channel, b"cat")
    channel.close()
    # Unlike a write, these do not look whether the channel is open, so they act as the thread that lost.
    channel.send_exit_status(0)
    request_exec(channel, b"cat")
    assert sent == [REQUEST, EOF, CLOSE], CHANGED


def test_a_send_that_fails_is_reported_and_not_raised(transport, monkeypatch):
    def fail(message):
        raise EOFError

    errors = []
    channel = open_channel(transport, lambda: errors.append("failed"), 30)
    monkeypatch.setattr(transport.packetizer, "send_message", fail)
    channel.shutdown_write()
    assert errors == ["failed"], CHANGED
