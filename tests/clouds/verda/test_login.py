"""Verda's credentials and tokens."""

import pytest

from gpufleet.clouds.errors import AccessDenied
from tests.rigs.cloud_user import OWNER
from tests.rigs.verda.rig import CLIENT_ID, CLIENT_SECRET

LOGIN = f"verda_client_id = {CLIENT_ID}\nverda_client_secret = {CLIENT_SECRET}\n"
WRONG = "verda_client_id = other\nverda_client_secret = other\n"


@pytest.fixture
def folder(rig, tmp_path, monkeypatch):
    """~/.verda, with no credentials in the variables. The URL stays the emulator's."""
    monkeypatch.setenv("HOME", str(tmp_path))
    for name in ("CLIENT_ID", "CLIENT_SECRET", "PROFILE", "HOME", "SHARED_CREDENTIALS_FILE"):
        monkeypatch.delenv(f"VERDA_{name}", raising=False)
        monkeypatch.delenv(f"DATACRUNCH_{name}", raising=False)
    (tmp_path / ".verda").mkdir()
    return tmp_path / ".verda"


def test_a_token_is_reused_and_replaced_before_it_ends(rig, cloud):
    for seconds in (0, 500, 90):
        rig.clock.sleep(seconds)
        cloud.machines(rig.region, OWNER)
    assert [call.op for call in rig.calls] == ["auth", "machines", "machines", "auth", "machines"]


def test_a_token_that_ends_early_is_replaced_and_the_launch_buys_one_machine(rig, user):
    rig.inject("unauthenticated", "launch")
    user.launch()
    assert (len(rig.calls_to("auth")), len(rig.machines())) == (2, 1)


def test_refused_credentials_are_named_by_their_source_alone(rig, cloud, monkeypatch):
    monkeypatch.setenv("VERDA_CLIENT_SECRET", "hunter2")
    with pytest.raises(AccessDenied, match="VERDA_CLIENT_ID and VERDA_CLIENT_SECRET") as raised:
        cloud.regions()
    assert "hunter2" not in str(raised.value) and len(rig.calls) == 1


def test_the_project_is_the_identity_and_doctor_tells_its_balance(rig, cloud):
    assert cloud.identity() == rig.project
    assert cloud.check_login().detail == f"project {rig.project}, balance 100.0 USD"


@pytest.mark.parametrize(
    "text",
    [
        f"[default]\n{LOGIN}",
        f"\ufeff[default]\n{LOGIN}".replace("\n", " \r\n"),
        f"# mine\n[default]\n  verda_client_id='{CLIENT_ID}'\n\tverda_client_secret = \"{CLIENT_SECRET}\" #",
        f"[other]\n{WRONG}\n[default]\n{WRONG}{LOGIN}",
    ],
    ids=["clean", "from Windows", "quoted and indented", "appended to"],
)
def test_the_file_is_read_as_people_save_it(cloud, folder, text):
    (folder / "credentials").write_bytes(text.encode())
    assert cloud.check_login().outcome == "passed"


def test_the_profile_is_the_variables_or_else_the_one_that_verdas_command_chose(rig, folder, monkeypatch):
    (folder / "credentials").write_text(f"[default]\n{WRONG}[team]\n{LOGIN}")
    assert rig.connect().check_login().outcome == "failed"
    (folder / "config.yaml").write_text("auth:\n  profile: team\n")
    assert rig.connect().check_login().outcome == "passed"
    monkeypatch.setenv("VERDA_PROFILE", "default")
    assert "profile 'default'" in rig.connect().check_login().detail


def test_the_old_variables_come_before_the_file(cloud, folder, monkeypatch):
    (folder / "credentials").write_text(f"[default]\n{WRONG}")
    monkeypatch.setenv("DATACRUNCH_CLIENT_ID", CLIENT_ID)
    monkeypatch.setenv("DATACRUNCH_CLIENT_SECRET", f"{CLIENT_SECRET}\r")
    assert cloud.check_login().outcome == "passed"


def test_half_of_the_variables_never_falls_back_to_the_file(rig, cloud, folder, monkeypatch):
    (folder / "credentials").write_text(f"[default]\n{LOGIN}")
    monkeypatch.setenv("VERDA_CLIENT_ID", "meant")
    assert "no VERDA_CLIENT_SECRET" in cloud.check_login().detail and rig.calls == []


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("unrelated", b"", "does not exist"),
        ("credentials", b"", "has no profile 'default'"),
        ("credentials", f"verda_client_secret = {CLIENT_SECRET}".encode(), "not an INI file"),
        ("credentials", f"[default]\n{CLIENT_SECRET}".encode(), "not an INI file"),
        ("credentials", b"[default]\nverda_client_id = a", "has no verda_client_secret"),
        ("credentials", f"[default]\n{LOGIN}".encode("utf-16"), "not UTF-8"),
    ],
)
def test_a_bad_file_is_an_error_that_names_it_and_no_secret(rig, cloud, folder, name, content, cause):
    (folder / name).write_bytes(content)
    check = cloud.check_login()
    assert check.outcome == "failed" and cause in check.detail and str(folder) in check.detail
    assert CLIENT_SECRET not in check.detail and rig.calls == []
