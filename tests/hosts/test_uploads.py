import os
import shutil
import subprocess
import tarfile

import pytest

from gpufleet.errors import GpufleetError
from gpufleet.hosts import uploads
from gpufleet.hosts.uploads import digest, pack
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
