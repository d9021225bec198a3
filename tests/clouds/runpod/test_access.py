"""The API key, the quota of calls, and listings."""

import json

import pytest

from gpufleet.clouds.errors import AccessDenied, OutcomeUnknown, Throttled
from gpufleet.clouds.retry import with_retries
from tests.rigs.cloud import Reply
from tests.rigs.cloud_user import OWNER
from tests.rigs.runpod.rig import API_KEY


@pytest.fixture
def key_file(rig, tmp_path, monkeypatch):
    monkeypatch.delenv("RUNPOD_API_KEY")
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / ".runpod").mkdir()
    return tmp_path / ".runpod" / "config.toml"


@pytest.mark.parametrize(
    "text",
    [
        '[other]\napi_key = "no"\n[default]\napi_key = "KEY"\n',
        "apikey = 'KEY'\napiurl = 'https://example.com/graphql'\n",
        'apiKey = "KEY"',
        '\ufeff# mine\r\n[default]  \r\napi_key = " KEY "  \r\n',
    ],
)
def test_the_key_is_read_from_the_file_as_tools_and_editors_save_it(rig, key_file, text):
    key_file.write_bytes(text.replace("KEY", API_KEY).encode())
    check = rig.connect().check_login()
    assert (check.outcome, check.detail) == ("passed", "the API key in ~/.runpod/config.toml")


@pytest.mark.parametrize(
    ("content", "said"),
    [
        (None, "Set RUNPOD_API_KEY"),
        (b'[other]\napi_key = "rpa_SECRET"', "under `[default]`"),
        (b"[default]\napi_key = rpa_SECRET", "line 2"),
        ('[default]\napi_key = "rpa_SECRET"'.encode("utf-16"), "not UTF-8"),
        ('[default]\napi_key = "“rpa_SECRET”"'.encode(), "Copy it again"),
        (b'[default]\napi_key = "rpa_SECRET"', "Check the API key in ~/.runpod/config.toml"),
    ],
)
def test_a_missing_or_bad_key_is_explained_and_never_shown(rig, key_file, content, said):
    if content:
        key_file.write_bytes(content)
    check = rig.connect().check_login()
    assert check.outcome == "failed" and said in check.detail and "SECRET" not in repr(check)


def test_the_variable_beats_the_file(rig, key_file, monkeypatch):
    key_file.write_text("not TOML")
    monkeypatch.setenv("RUNPOD_API_KEY", f"{API_KEY}\r\n")
    assert rig.connect().check_login().detail == "the API key in RUNPOD_API_KEY"


def test_a_key_that_may_only_read_is_told_apart_from_an_outage(rig, cloud, user):
    rig.inject("deny", "launch")
    with pytest.raises(AccessDenied, match="RUNPOD_API_KEY needs read and write access"):
        user.launch()
    rig.inject("fail")
    assert cloud.check_login().outcome == "unknown"


def test_the_accounts_key_goes_into_no_pod_and_the_pods_own_is_hidden_from_jobs(rig, user):
    user.launch()
    [pod] = rig.machines()
    assert API_KEY not in json.dumps(pod.extra)
    assert {"RUNPOD_API_KEY", *pod.extra["body"]["env"]} <= set(pod.extra["argv"])


def test_the_client_waits_for_a_spent_quota_without_being_refused(rig, cloud):
    began = rig.clock.now()
    for _ in range(61):
        cloud.machines(rig.region, OWNER)
    assert [call.refused for call in rig.calls] == [None] * 61 and rig.clock.now() >= began + 60


def test_a_quota_that_others_have_spent_is_waited_out_with_one_more_call(rig, cloud):
    cloud.machines(rig.region, OWNER)
    rig.calls_per_minute = 1
    with pytest.raises(Throttled):
        cloud.machines(rig.region, OWNER)
    assert with_retries(cloud, rig.clock).machines(rig.region, OWNER) == []
    assert [call.refused for call in rig.calls] == [None, "throttled", None]


def test_a_listing_follows_its_cursor(rig, user):
    rig.page_size = 2
    user.launch(5)
    assert [machine.slot for machine in user.live()] == [0, 1, 2, 3, 4]
    assert ["cursor" in call.params for call in rig.calls_to("machines")] == [False, True, True]


def test_one_listing_serves_each_region_once_and_only_until_something_changes(rig, cloud, user):
    rig.hidden_polls, (near, far) = 0, rig.regions

    def calls_for(region):
        before = len(rig.calls_to("machines"))
        cloud.machines(region, OWNER)
        return len(rig.calls_to("machines")) - before

    assert [calls_for(region) for region in (near, far, near)] == [1, 0, 1]
    rig.clock.sleep(2)
    assert calls_for(far) == 1
    user.launch()
    assert len(cloud.machines(near, OWNER)) == 1


@pytest.mark.parametrize("reply", [Reply.json({}), Reply.json({"pods": None}), Reply(200, b"<html>")])
def test_a_reply_with_no_list_is_not_an_empty_account(rig, cloud, monkeypatch, reply):
    rig.spec = None
    monkeypatch.setattr(rig, "list_pods", lambda request: reply)
    with pytest.raises(OutcomeUnknown):
        cloud.machines(rig.region, OWNER)
