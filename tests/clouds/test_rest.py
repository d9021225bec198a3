"""The shared HTTP client, against a server on loopback."""

import threading
from types import SimpleNamespace

import pytest

from gpufleet.clouds import rest
from gpufleet.clouds.errors import CloudError, NoCapacity, OutcomeUnknown, Throttled
from gpufleet.parallel import in_parallel
from tests.rigs.cloud import Reply, serving
from tests.rigs.memory_cloud import FakeClock


@pytest.fixture
def api():
    """A server that gives `answer(request)`, and notes each request with the time on `clock`."""
    api = SimpleNamespace(
        clock=FakeClock(), seen=[], answer=lambda _: Reply.json({}), tls_context=lambda: None
    )

    def serve(request):
        api.seen.append((request, api.clock.elapsed))
        return api.answer(request)

    def client(interval=0, key="k3y"):
        def error_of(_, reply):
            return NoCapacity("sold out") if reply.body == {"code": "sold-out"} else None

        return rest.RestClient("acme", api.url, api.clock, lambda: {"Authorization": key}, error_of, interval)

    api.serve, api.client = serve, client
    with serving(api) as server:
        api.url = f"http://127.0.0.1:{server.server_address[1]}/v1/"
        yield api


@pytest.mark.parametrize(
    ("reply", "error"),
    [
        (Reply.json({"code": "sold-out"}, 503), NoCapacity),
        (Reply(502, b"<html>Bad Gateway</html>"), OutcomeUnknown),
        (Reply(400, b"odd"), CloudError),
        (Reply(307, headers={"Location": "/elsewhere"}), CloudError),
        (Reply(429, b"slow down"), Throttled),
        (None, OutcomeUnknown),
    ],
)
def test_a_request_is_sent_once_and_its_failure_is_named_for_the_next_move(api, reply, error):
    api.answer = lambda _: reply
    with pytest.raises(CloudError) as raised:
        api.client().call("POST", "/machines", {"type": "big"})
    assert type(raised.value) is error
    assert [(request.path, request.json()) for request, _ in api.seen] == [("/v1/machines", {"type": "big"})]


def test_a_server_that_never_answers_times_out(api, monkeypatch):
    monkeypatch.setattr(rest, "READ_SECONDS", 0.05)
    released = threading.Event()
    api.answer = lambda _: released.wait() and None
    with pytest.raises(OutcomeUnknown, match="acme did not answer GET /machines"):
        api.client().call("GET", "/machines")
    released.set()


def test_the_login_is_neither_replaced_by_netrc_nor_quoted_in_an_error(api, monkeypatch, tmp_path):
    (tmp_path / "netrc").write_text("default login someone password other\n")
    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
    api.client().call("GET", "/machines")
    assert api.seen[0][0].headers["Authorization"] == "k3y"
    for key in ("s3cret\nmore", "“s3cret”"):
        with pytest.raises(CloudError, match="can't be part of") as raised:
            api.client(key=key).call("GET", "/machines")
        assert "s3cret" not in str(raised.value)


def test_all_clients_of_an_api_keep_its_pace_and_heed_retry_after(api):
    replies = iter([Reply.json({}), Reply(429, headers={"Retry-After": "7"}), Reply.json({})])
    api.answer = lambda _: next(replies)
    api.client(1).call("GET", "/a")
    with pytest.raises(Throttled):
        api.client(1).call("POST", "/b")
    api.client(1).call("GET", "/c")
    assert [at for _, at in api.seen] == [0, 1, 8]


def test_pages_are_followed_to_their_end_or_to_the_limit(api, monkeypatch):
    api.answer = lambda request: Reply.json(int(request.query.get("at", 0)) + int(request.query["size"]))
    assert list(api.client().pages("/a", {"size": 2}, lambda at: {"at": at} if at < 6 else None)) == [2, 4, 6]
    monkeypatch.setattr(rest, "MAX_PAGES", 3)
    with pytest.raises(CloudError, match="more than 3 pages"):
        list(api.client().pages("/a", {"size": 2}, lambda at: {"at": at}))


def test_threads_share_a_read_but_never_one_that_was_sent_before_they_asked(api):
    client, others = api.client(), 5
    first_is_sent, all_asked, ticks = threading.Event(), threading.Event(), client._ticks

    def tick():
        if (number := next(ticks)) == 2 + others:  # the first thread's asking and sending, then the others'
            all_asked.set()
        return number

    client._ticks = iter(tick, None)

    def answer(_):
        number = len(api.seen)
        first_is_sent.set()
        assert all_asked.wait(30)
        return Reply.json(number)

    def read(turn):
        assert turn == 0 or first_is_sent.wait(30)
        return client.call("GET", "/machines").body

    api.answer = answer
    assert in_parallel(read, range(1 + others)) == [1] + [2] * others
