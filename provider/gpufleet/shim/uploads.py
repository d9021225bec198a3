"""A task's archive of files, whose top-level entry N is its Nth upload."""

from __future__ import annotations

import os
import shutil
import tarfile
from pathlib import Path
from typing import IO, Iterator

from . import kernel
from .errors import JobError


def entries(
    archive: Path, destinations: dict[int, str]
) -> Iterator[tuple[str, tarfile.TarInfo, IO[bytes] | None]]:
    """Yields where each entry goes, the entry and its content."""
    if not destinations:
        return
    if not archive.exists():
        raise JobError("its files were not sent to the host")
    try:
        with tarfile.open(archive) as tar:
            for entry in tar:
                number, *rest = os.path.normpath(entry.name).split("/")
                if not number.isdigit() or not (
                    entry.isfile() or entry.isdir() or entry.issym() or entry.islnk()
                ):
                    raise JobError(f"its files hold an entry that cannot be copied: {entry.name!r}")
                root = destinations.get(int(number))
                if root is None:
                    continue
                content = tar.extractfile(entry) if entry.isfile() or entry.islnk() else None
                yield os.path.join(root, *rest), entry, content
    except (tarfile.TarError, EOFError, KeyError) as error:
        raise JobError(f"its files are damaged: {error}") from error


def unpack(archive: Path, destinations: dict[int, str], within: Path) -> None:
    """Extracts the uploads over what an earlier start left, but never through a link out of `within`."""
    for path, entry, content in entries(archive, destinations):
        folder = path if entry.isdir() else os.path.dirname(path)
        if not kernel.is_within(os.path.realpath(folder), within):
            raise JobError(f"its file {entry.name!r} would be written outside its folder, through a link")
        os.makedirs(folder, 0o755, exist_ok=True)
        if entry.isdir():
            os.chmod(path, entry.mode & 0o777 | 0o700)
            continue
        Path(path).unlink(missing_ok=True)
        write(path, entry, content)


def write(path: str, entry: tarfile.TarInfo, content: IO[bytes] | None) -> None:
    """Makes an entry's file or link at a path that is free."""
    if content is None:
        os.symlink(entry.linkname, path)
        return
    with open(path, "wb") as file:
        shutil.copyfileobj(content, file)
    os.chmod(path, entry.mode & 0o777)
    os.utime(path, (entry.mtime, entry.mtime))


def repack(archive: Path, destinations: dict[int, str], out: tarfile.TarFile, owner: tuple[int, int]) -> None:
    """Adds the files under their full paths, as a container's `cp` takes them."""
    for path, entry, content in entries(archive, destinations):
        if path == "/":
            continue
        copy = tarfile.TarInfo(path.lstrip("/"))
        copy.mode, copy.mtime, (copy.uid, copy.gid) = entry.mode, entry.mtime, owner
        if content is None:
            copy.type, copy.linkname = entry.type, entry.linkname
        else:
            copy.size = content.seek(0, os.SEEK_END)
            content.seek(0)
        out.addfile(copy, content)
