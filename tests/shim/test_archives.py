"""Uploads by digest: sent once, shared by tasks, and deleted with the last that needs them."""

from dataclasses import replace

import pytest

from gpufleet.hosts import uploads
from gpufleet.model.queues import Queue
from gpufleet.model.tasks import Upload
from tests.shim.hosts import OWNER, array, queue, task, with_files

pytestmark = pytest.mark.slow


@pytest.fixture
def code(tmp_path):
    """A folder with a file, a program and a link, as an upload."""
    folder = tmp_path / "code"
    (folder / "empty é").mkdir(parents=True)
    (folder / "note").write_text("first")
    (folder / "run").touch(0o755)
    (folder / "link").symlink_to("note")
    return folder, (Upload(str(folder), "."),)


def test_an_upload_is_stored_once_until_nothing_refers_to_it(own_host, code):
    host, (_, files) = own_host, code
    direct = with_files(task("a", "cat note", uploads=files))
    later = array("c", "cat note", uploads=files, after=["missing"])
    host.send(direct)
    unwanted = {direct.files: lambda: pytest.fail("it was packed again")}
    host.deliver(OWNER, [], queue(array("b", "cat note", uploads=files), later), unwanted)
    assert [host.log(name, follow=True) for name in "ab"] == ["first", "first"]
    assert (host.task_folder("a") / "files.tar").samefile(host.task_folder("b") / "files.tar")
    host.remove(OWNER, "ab")
    assert host.observe().uploads == (direct.files,)
    host.send(queue=Queue())
    assert host.observe().uploads == ()
    refused = host.deliver(OWNER, [direct], queue(later)).refused
    lacking = "cannot start: the host does not have its files. Run `pulumi up` to send them"
    assert refused == {"a": f"job a {lacking}", "c": f"job c {lacking}"}


def test_a_known_task_keeps_its_files(own_host, code):
    host, (folder, files) = own_host, code
    first = with_files(task("a", "cat note", "sleep 60", uploads=files, restart_always=True))
    host.send(first)
    host.await_log("a", "first")
    (folder / "note").write_text("half-edited")
    host.send(with_files(first))
    assert host.observe().uploads == (first.files,)
    host.kill(host.supervisor_pid("a"))
    host.send(with_files(first))
    host.await_log("a", "firstfirst")


def test_files_that_changed_after_they_were_hashed_are_not_kept_under_that_digest(own_host, code):
    host, (folder, files) = own_host, code
    hashed = with_files(task("a", "cat note", uploads=files))
    (folder / "note").write_text("second")
    host.send(hashed)
    assert host.observe().uploads == (uploads.digest(files),)
    (folder / "note").write_text("first")
    host.send(replace(hashed, id="b"))
    assert [host.log(name, follow=True) for name in "ab"] == ["second", "first"]


def test_an_entry_whose_files_changed_after_they_were_hashed_can_be_sent_again(own_host, code):
    host, (folder, files) = own_host, code
    hashed = array("a", "cat note", uploads=files, after=["missing"])
    (folder / "note").write_text("second")
    host.send(queue=queue(hashed))
    assert not host.deliver(OWNER, [], queue(replace(hashed, after=()))).refused
    assert host.log("a", follow=True) == "second"
