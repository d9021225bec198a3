"""Whatever frames a host sends, a download writes only in its folder."""

import io
import os
from types import SimpleNamespace

import pytest

from gpufleet.errors import GpufleetError
from gpufleet.hosts import downloads
from gpufleet.hosts.errors import HostError
from gpufleet.shim import frames
from gpufleet.shim.calls import REPLY

TASK = {"kind": "task", "id": "a", "state": "done", "outputs": 1}


def file(path, data=b"sent", **more):
    return {"kind": "file", "path": path, "first": True, "last": True, **more}, data


def entry(kind, path, target=None):
    return {"kind": kind, "path": path, "target": target}, b""


@pytest.fixture
def outside(tmp_path):
    """A folder beside the download's, which must stay as it is."""
    path = tmp_path / "outside"
    path.mkdir()
    (path / "kept").write_text("kept")
    (tmp_path / "pulled/M=1").mkdir(parents=True)
    yield path
    assert sorted(os.listdir(tmp_path)) == ["outside", "pulled"] and os.listdir(tmp_path / "pulled") == [
        "M=1"
    ]
    assert os.listdir(path) == ["kept"] and (path / "kept").read_text() == "kept"


@pytest.fixture
def folder(outside):
    return outside.parent / "pulled/M=1"


def receive(folder, *sent, raw=b""):
    stream = io.BytesIO()
    for header, data in ((TASK, b""), *sent):
        frames.write(stream, header, data)
    chunks = [REPLY + b'{"result": null}\n', stream.getvalue() + raw]
    transport = SimpleNamespace(name="host", stream=lambda argv, stdin: iter(chunks))
    return dict(downloads.download(transport, "owner", folder.parent, {"a": [folder.name]}))["a"]


@pytest.mark.parametrize("kind", ["file", "folder", "symlink", "hardlink"])
def test_a_path_that_leads_out_is_refused(folder, outside, kind):
    paths = [f"{outside}/kept", "../../outside/kept", "a/../../x", "..", "", "a\0b", None, "a/" * 101 + "b"]
    sent = [file(path) if kind == "file" else entry(kind, path, "good") for path in paths]
    result = receive(folder, file("good"), *sent)
    assert len(result.problems) == len(paths) and os.listdir(folder) == ["good"]


def test_only_links_that_stay_inside_are_made_and_none_is_written_through(folder, outside):
    targets = [str(outside), "../../outside", "..", "here/.."]
    links = [entry("symlink", f"out-{number}", target) for number, target in enumerate(targets)]
    inside = [entry("symlink", "here", "."), entry("symlink", "d/up", "../f"), file("f")]
    result = receive(folder, *inside, *links, file("here/g"))
    assert sorted(os.listdir(folder)) == ["d", "f", "here"] and (folder / "d/up").read_text() == "sent"
    assert len(result.skipped) == len(targets)
    assert result.problems == ["here/g: a file or a link named here is in the way"]


def test_links_that_are_in_the_folder_already_are_not_followed(folder, outside):
    (folder / "dir").symlink_to(outside)
    (folder / "soft").symlink_to(outside / "kept")
    os.link(outside / "kept", folder / "hard")
    copies = [entry("hardlink", "copy", target) for target in ("soft", "dir/kept", "../../outside/kept")]
    result = receive(
        folder, *copies, file("dir/kept"), entry("folder", "dir/new"), file("soft"), file("hard")
    )
    assert (result.files, len(result.problems)) == (2, 5)
    assert (folder / "soft").read_text() == (folder / "hard").read_text() == "sent"
    assert not (folder / "copy").exists()


def test_a_members_folder_that_is_a_link_is_not_followed(folder, outside):
    folder.rmdir()
    folder.symlink_to(outside)
    assert "is in the way" in receive(folder, file("kept")).problems[0]


def test_a_device_and_odd_fields_make_nothing_special(folder):
    result = receive(folder, entry("device", "null"), file("f", executable=0o6777, mtime=1e300))
    assert result.problems == ["null: it is of an unknown kind"] and os.listdir(folder) == ["f"]
    assert (folder / "f").stat().st_mode & 0o7000 == 0


@pytest.mark.parametrize(
    "raw",
    [b"[]\n", b"x" * 100_000, b'{"size": 99999999999}\n', b'{"size": 5}\nab', b'{"kind":"task","size":0}\n'],
)
def test_a_stream_that_breaks_off_leaves_the_earlier_file(folder, raw):
    (folder / "f").write_text("earlier")
    with pytest.raises(HostError):
        receive(folder, file("f", last=False), raw=raw)
    assert os.listdir(folder) == ["f"] and (folder / "f").read_text() == "earlier"


def test_the_limits_end_a_download(folder, monkeypatch):
    monkeypatch.setattr(downloads, "MAX_ENTRIES", 2)
    with pytest.raises(HostError, match="more than 2 files"):
        receive(folder, *map(file, "abc"))
    monkeypatch.setattr(downloads, "SPARE_BYTES", 1 << 60)
    with pytest.raises(GpufleetError, match="would be left on its disk"):
        receive(folder, file("d"))
    assert sorted(os.listdir(folder)) == ["a", "b"]
