"""Where Lambda's key comes from, and what a user is told without one."""

import pytest

from gpufleet.clouds.errors import AccessDenied
from tests.rigs.lambdalabs.rig import API_KEY


@pytest.fixture
def key_file(rig, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.delenv("LAMBDA_API_KEY")
    (tmp_path / ".lambda_cloud").mkdir()
    return tmp_path / ".lambda_cloud/lambda_keys"


@pytest.mark.parametrize(
    "text",
    [
        "api_key = KEY\n",
        "api_key=KEY",
        '\ufeffapi_key = "KEY"  \r\n',
        "# api_key = old\nssh_key_name = mine\n  api_key\t= 'KEY' # since May\n",
    ],
)
def test_the_key_is_read_from_its_file_as_people_save_it(cloud, key_file, text):
    key_file.write_bytes(text.replace("KEY", API_KEY).encode())
    assert cloud.check_login().outcome == "passed"


def test_the_variable_beats_the_file(cloud, key_file, monkeypatch):
    key_file.write_text("api_key = old\n")
    monkeypatch.setenv("LAMBDA_API_KEY", f"{API_KEY}\n")
    assert cloud.check_login().outcome == "passed"


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (None, "No such file.*Set LAMBDA_API_KEY"),
        (API_KEY.encode(), "api_key = KEY"),
        (f"api_key =\n{API_KEY}".encode(), "api_key = KEY"),
        (f"api_key = {API_KEY}".encode("utf-16"), "Save it as UTF-8"),
        (f"api_key = “{API_KEY}”".encode(), "character"),
    ],
    ids=["no file", "only the key", "two lines", "UTF-16", "curly quotes"],
)
def test_a_file_with_no_usable_key_is_explained_without_the_key_or_a_call(
    rig, cloud, key_file, content, cause
):
    if content:
        key_file.write_bytes(content)
    with pytest.raises(AccessDenied, match=cause) as raised:
        cloud.regions()
    assert API_KEY not in str(raised.value) and rig.calls == []


def test_a_wrong_key_fails_the_login_in_lambdas_own_words(cloud, monkeypatch):
    monkeypatch.setenv("LAMBDA_API_KEY", "secret_revoked")
    check = cloud.check_login()
    assert check.outcome == "failed" and "invalid, expired, or deleted" in check.detail
    assert "LAMBDA_API_KEY" in check.fix and "secret_revoked" not in repr(check)
