"""No stored field changes. An unknown key is ignored and defaults are left out, so no reader would tell."""

from dataclasses import field, make_dataclass
from typing import Literal

import pytest

from tests.compat import snapshots
from tests.compat.stored_fields import readable_fields, stored_fields

PORT = ("port", int, field(default=22))


def record(*fields, name="Record"):
    return make_dataclass(name, fields, frozen=True)


def sample(*fields, state=Literal["on", "off"], default=None, name="Inner"):
    """Returns the entries of a record that holds another, which has these fields, in two places."""
    inner = record(("state", state, field(default="on")), *fields, name=name)
    first = ("first", inner | None, field(default=default and inner(**default)))
    return stored_fields({"Thing.args": record(("others", tuple[inner, ...]), first)})


def with_port(**changes):
    return sample(("port", int, field(default=22)), **changes)


@pytest.fixture
def folder(tmp_path):
    snapshots.add("1.9", {"sample": with_port()}, tmp_path)
    return tmp_path


def test_every_released_field_is_stored_as_it_was():
    released = snapshots.read("stored-fields")
    assert "Offers.decision.nodes.route.jump.port" in released
    assert snapshots.breaks(released, readable_fields(released)) == []


@pytest.mark.parametrize(
    ("changed", "message"),
    [
        (sample(), "port was removed or renamed"),
        (sample(("ssh_port", int, field(default=22))), "port was removed or renamed"),
        (sample(("port", str, field(default=22))), 'port changed its type from "int" to "str"'),
        (sample(("port", int, field(default=23))), "port changed its default from 22 to 23"),
        (sample(("port", int, field(kw_only=True))), "port has become required"),
        (with_port(state=Literal["on"]), 'state no longer allows "off"'),
        (sample(PORT, ("user", str, field(kw_only=True))), "user is new and has no default"),
    ],
)
def test_a_change_is_named_wherever_its_record_is_stored(folder, changed, message):
    found = snapshots.breaks(snapshots.read("sample", folder), changed)
    assert {f"Thing.args.others.{message}", f"Thing.args.first.{message}"} <= set(found)


def test_a_changed_default_that_is_a_record_is_named():
    found = snapshots.breaks(with_port(default={"port": 22}), with_port(default={"port": 80}))
    assert found == ['Thing.args.first changed its default from {} to {"port": 80}']


@pytest.mark.parametrize(
    "grown",
    [
        with_port(name="Renamed"),
        with_port(state=Literal["new", "on", "off"]),
        sample(("user", str, field(default="")), PORT),
        sample(PORT, ("jump", record(("hostname", str)) | None, field(default=None))),
    ],
)
def test_an_addition_or_a_new_class_name_passes(folder, grown):
    assert snapshots.breaks(snapshots.read("sample", folder), grown) == []


def test_a_later_release_adds_a_file_and_is_then_guarded_too(folder):
    before = (folder / "1.9/sample.json").read_text()
    grown = sample(PORT, ("user", str, field(default="")), state=Literal["on", "off", "new"])
    snapshots.add("1.10", {"sample": grown}, folder)
    assert (folder / "1.9/sample.json").read_text() == before
    assert "port" not in (folder / "1.10/sample.json").read_text()
    assert snapshots.read("sample", folder) == grown


@pytest.mark.parametrize(
    ("version", "entries", "message"),
    [("2.0", sample(), "port was removed"), ("1.9", with_port(), "not later")],
)
def test_a_release_cannot_drop_an_entry_or_be_written_again(folder, version, entries, message):
    with pytest.raises(SystemExit, match=message):
        snapshots.add(version, {"sample": entries}, folder)
    assert [release.name for release in folder.iterdir()] == ["1.9"]
