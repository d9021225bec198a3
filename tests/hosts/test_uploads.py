import hashlib
import os
import shutil
import subprocess
import tarfile
from unittest.mock import Mock

import pytest

from gpufleet.errors import GpufleetError
from gpufleet.hosts import uploads
from gpufleet.hosts.uploads import Hasher, digest, pack
from gpufleet.model.tasks import Upload


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return folder


def of(*paths):
    return [Upload(str(path), "there") for path in paths]


def members(*paths):
    with pack(of(*paths)) as file, tarfile.open(fileobj=file, mode="r:gz") as archive:
        return {member.name: member for member in archive}


def files_in(folder):
    return {name.removeprefix("0/") for name, member in members(folder).items() if member.isfile()}


def test_tar_unpacks_each_upload_under_its_number(tmp_path):
    code = write(tmp_path / "code", {"run.sh": "echo", "é $(x)/a b": "text"})
    (code / "run.sh").chmod(0o755)
    (code / "outside").symlink_to(tmp_path)
    (code / "empty").mkdir()
    os.link(code / "run.sh", code / "same")
    os.mkfifo(code / "pipe")
    (tmp_path / "named").symlink_to(code / "é $(x)/a b")
    out = tmp_path / "out"
    out.mkdir()
    with pack(of(code, tmp_path / "named")) as file:
        subprocess.run(["tar", "xzf", "-"], input=file.read(), cwd=out, check=True)
    assert sorted(os.listdir(out / "0")) == ["empty", "outside", "run.sh", "same", "é $(x)"]
    assert os.access(out / "0/run.sh", os.X_OK)
    assert (out / "0/outside").readlink() == tmp_path
    assert not (out / "1").is_symlink()
    assert (out / "1").read_text() == "text"
    assert digest(of(out / "0", out / "1")) == digest(of(code, tmp_path / "named"))


@pytest.mark.parametrize(
    ("top", "nested"),
    [
        ("*.log\n!keep.log\n", ""),
        ("\ufeff*.log\r\n/build/\r\n", "!a.log\r\n"),
        ("build\n!build/a.py\n", ""),
        ("build/\n", "!build/\n"),
        ("*\n!*/\n!*.py\n", ""),
        ("/*\n!/src\n", "/a.py\n"),
        ("build/**\n!build/a.py\n", "build/*\n!build/a.py\n"),
        ("*.log\n", "!build\n"),
        ("!\nbad\\\n[\n# note\nkeep.log  \n", "**/deep\n"),
    ],
)
def test_gitignore_means_what_it_does_to_git(tmp_path, home, top, nested):
    folders = ["", "build/", "src/", "src/build/", "src/build/deep/"]
    tree = {folder + name: "" for folder in folders for name in ("a.py", "a.log", "keep.log")}
    code = write(tmp_path / "code", {**tree, ".gitignore": top, "src/.gitignore": nested})
    subprocess.run(["git", "init", "-q", "--template="], cwd=code, check=True)
    listed = subprocess.check_output(
        ["git", "ls-files", "--others", "--exclude-standard"], cwd=code, text=True
    )
    assert files_in(code) == set(listed.splitlines())


def test_dstackignore_has_the_last_word_and_state_and_environments_stay_behind(tmp_path):
    left = [
        ".git/HEAD",
        "a/.pulumi/stacks/dev.json",
        "py/pyvenv.cfg",
        "c/conda-meta/history",
        "b.bin",
        "notes",
    ]
    rules = {".gitignore": "*.bin", ".dstackignore": "!a.bin\nnotes"}
    write(tmp_path, {**dict.fromkeys([*left, "a.bin", "venv/__init__.py"], ""), **rules})
    assert files_in(tmp_path) == {"a.bin", "venv/__init__.py", *rules}


@pytest.mark.parametrize(
    ("change", "counts"),
    [
        ("touch -d 2001-01-01 a; chmod 664 a", False),
        ("echo more > out.log", False),
        ("echo more >> a", True),
        ("mv a b", True),
        ("chmod +x a", True),
        ("ln -sf b link", True),
    ],
)
def test_the_digest_covers_content_names_and_the_executable_bit_only(tmp_path, change, counts):
    first = write(tmp_path / "first", {"a": "text", ".gitignore": "*.log"})
    (first / "link").symlink_to("a")
    second = shutil.copytree(first, tmp_path / "second", symlinks=True)
    subprocess.run(["sh", "-c", change], cwd=second, check=True)
    assert (digest(of(first)) != digest(of(second))) == counts


@pytest.mark.parametrize("function", [digest, pack])
def test_a_missing_path_names_itself(tmp_path, function):
    with pytest.raises(GpufleetError, match=f"{tmp_path}/absent: No such file"):
        function(of(tmp_path / "absent"))


def test_what_jobs_share_is_walked_and_read_once(tmp_path, monkeypatch):
    code = write(tmp_path / "code", {"a": "a", "lib/b": "b", "c.log": "c", ".gitignore": "/*.log"})
    other = write(tmp_path, {"other": "text"}) / "other"
    (code / "link").symlink_to("a")
    lists = [of(code), of(code, other), of(other, code), of(code / "a", code), of(code / "link")]
    alone = list(map(digest, lists))
    assert len(set(alone)) == len(lists)

    walked, listdir = [], os.listdir
    monkeypatch.setattr(os, "listdir", lambda path: walked.append(path) or listdir(path))
    opened = Mock(wraps=open)
    monkeypatch.setattr(uploads, "open", opened, raising=False)
    assert list(map(Hasher().digest, lists)) == alone
    assert walked == [str(code), str(code / "lib")]
    read = [call.args[0] for call in opened.call_args_list]
    assert len(read) == len(set(read)) == 5


def test_the_digest_of_a_second_upload_has_its_number(tmp_path):
    write(tmp_path, {"empty": "", "code/0": ""})
    empty = f"file {hashlib.sha256().hexdigest()}"
    hashed = f"0\0{empty}\0" + "1\0folder\0" + f"1/0\0{empty}\0"
    assert digest(of(tmp_path / "empty", tmp_path / "code")) == hashlib.sha256(hashed.encode()).hexdigest()


def test_the_limits_are_for_each_job_and_all_its_uploads(tmp_path, monkeypatch):
    monkeypatch.setattr(uploads, "MAX_ENTRIES", 3)
    one, other, hasher = write(tmp_path / "one", {"a": ""}), write(tmp_path / "other", {"b": ""}), Hasher()
    assert hasher.digest(of(one)) != hasher.digest(of(other))
    with pytest.raises(GpufleetError, match="other: a job may have 3 files"):
        hasher.digest(of(one, other))
    for _ in range(2):
        with pytest.raises(GpufleetError, match="absent: No such file"):
            hasher.digest(of(one, tmp_path / "absent"))


def test_too_many_bytes_are_refused_unread(tmp_path):
    with (tmp_path / "weights").open("w") as file:
        file.truncate(1 << 40)
    with pytest.raises(GpufleetError, match=r"1024 MiB.*weights.*\.dstackignore"):
        digest(of(tmp_path))


def test_too_many_files_are_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(uploads, "MAX_ENTRIES", 3)
    with pytest.raises(GpufleetError, match="may have 3 files"):
        pack(of(write(tmp_path, dict.fromkeys("abcd", ""))))


def test_too_deep_a_tree_is_refused(tmp_path):
    with pytest.raises(GpufleetError, match="nest 100 deep"):
        pack(of(write(tmp_path, {"a/" * 101 + "file": ""})))
