"""The local files that a job gets a copy of: which they are, their digest, and their archive."""

import hashlib
import os
import stat
import tarfile
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO, BinaryIO

from gpufleet.errors import GpufleetError
from gpufleet.hosts.ignores import Rules, is_ignored, read_rules
from gpufleet.model.tasks import Upload

MAX_BYTES = 1 << 30
MAX_ENTRIES = 100_000
MAX_DEPTH = 100

_ALWAYS_EXCLUDED = {".git", ".pulumi"}
_ENVIRONMENT_MARKERS = ("pyvenv.cfg", "conda-meta")


@dataclass(frozen=True)
class _Entry:
    path: str
    name: str  # in the archive
    status: os.stat_result

    @property
    def size(self) -> int:
        return self.status.st_size if stat.S_ISREG(self.status.st_mode) else 0


@dataclass(frozen=True)
class _Listing:
    """The entries of one upload, named as if it were the first."""

    entries: list[_Entry]
    size: int


class Hasher:
    """Gives the digests of many jobs' uploads, and walks each upload and reads each file only once."""

    def __init__(self) -> None:
        self._listings: dict[str, _Listing | str] = {}  # or its error, by the upload's local path
        self._descriptions: dict[str, str] = {}  # of files, by path
        self._records: dict[tuple[int, str], bytes] = {}  # by the upload's number and local path

    def digest(self, uploads: Sequence[Upload]) -> str:
        """Returns a hash of the uploads that is the same in every checkout.

        It covers names, contents, link targets and executable bits.
        """
        entries, size = [], 0
        for upload in uploads:
            listing = self._listing(upload)
            entries += listing.entries
            size += listing.size
            _check_limits(upload.local_path, entries, size)
        total = hashlib.sha256()
        with _reporting_read_errors():
            for number, upload in enumerate(uploads):
                total.update(self._record(number, upload))
        return total.hexdigest()

    def _listing(self, upload: Upload) -> _Listing:
        if (path := upload.local_path) not in self._listings:
            try:
                with _reporting_read_errors():
                    entries = _list_entries([upload])
                self._listings[path] = _Listing(entries, sum(entry.size for entry in entries))
            except GpufleetError as error:
                self._listings[path] = str(error)
        if isinstance(listing := self._listings[path], str):
            raise GpufleetError(listing)
        return listing

    def _record(self, number: int, upload: Upload) -> bytes:
        """Returns what is hashed of the upload at this place in a job's list."""
        if (key := (number, upload.local_path)) not in self._records:
            self._records[key] = _encode(
                (f"{number}{entry.name.removeprefix('0')}", self._description(entry))
                for entry in self._listing(upload).entries
            )
        return self._records[key]

    def _description(self, entry: _Entry) -> str:
        # A link is followed where it is the upload itself, so one path can be of two kinds.
        if not stat.S_ISREG(entry.status.st_mode):
            return _describe(entry)
        if (path := os.path.normpath(entry.path)) not in self._descriptions:
            self._descriptions[path] = _describe(entry)
        return self._descriptions[path]


def digest(uploads: Sequence[Upload]) -> str:
    """Returns the digest of one job's uploads, as they are now."""
    return Hasher().digest(uploads)


def digest_of_archive(file: BinaryIO) -> str:
    """Returns the `digest` of the uploads as `pack` found them, and rewinds the file."""
    with tarfile.open(fileobj=file) as archive:
        found = _encode((member.name, _describe_member(archive, member)) for member in archive)
    file.seek(0)
    return hashlib.sha256(found).hexdigest()


def pack(uploads: Sequence[Upload]) -> BinaryIO:
    """Returns a gzipped tar in a temporary file, whose top-level entry `N` is uploads[N]."""
    with _reporting_read_errors(), ExitStack() as on_failure:
        entries = _list_entries(uploads)
        file = on_failure.enter_context(tempfile.TemporaryFile())
        with tarfile.open(fileobj=file, mode="w:gz", compresslevel=1) as archive:
            for entry in entries:
                _add(archive, entry)
        file.seek(0)
        on_failure.pop_all()
    return file


@contextmanager
def _reporting_read_errors() -> Iterator[None]:
    """Turns an OSError into an error for the user."""
    try:
        yield
    except OSError as error:
        raise GpufleetError(
            f"Cannot upload {error.filename or 'the files'}: {error.strerror or error}."
        ) from error


def _describe(entry: _Entry) -> str:
    """Returns what the digest covers of an entry, apart from its name."""
    mode = entry.status.st_mode
    if stat.S_ISDIR(mode):
        return "folder"
    if stat.S_ISLNK(mode):
        return f"link {os.readlink(entry.path)}"
    with open(entry.path, "rb") as file:
        return _describe_file(file, mode)


def _describe_member(archive: tarfile.TarFile, member: tarfile.TarInfo) -> str:
    if member.issym():
        return f"link {member.linkname}"
    file = archive.extractfile(member)
    return _describe_file(file, member.mode) if file else "folder"


def _describe_file(file: IO[bytes], mode: int) -> str:
    content = hashlib.sha256()
    while chunk := file.read(1 << 18):
        content.update(chunk)
    return f"{'program' if mode & stat.S_IXUSR else 'file'} {content.hexdigest()}"


def _encode(descriptions: Iterable[tuple[str, str]]) -> bytes:
    """Returns what is hashed of these entries, each given by its name and description."""
    return b"".join(os.fsencode(f"{name}\0{description}\0") for name, description in descriptions)


def _add(archive: tarfile.TarFile, entry: _Entry) -> None:
    mode = entry.status.st_mode
    member = tarfile.TarInfo(entry.name)
    member.mode, member.mtime, member.size = (
        mode & 0o777 | stat.S_IWUSR,
        int(entry.status.st_mtime),
        entry.size,
    )
    if stat.S_ISREG(mode):
        with open(entry.path, "rb") as file:
            archive.addfile(member, file)
        return
    if stat.S_ISLNK(mode):
        member.type, member.linkname = tarfile.SYMTYPE, os.readlink(entry.path)
    else:
        member.type = tarfile.DIRTYPE
    archive.addfile(member)


def _list_entries(uploads: Sequence[Upload]) -> list[_Entry]:
    """Returns all that is to be uploaded. It checks the limits before any content is read."""
    entries, size = [], 0
    for number, upload in enumerate(uploads):
        top = _Entry(upload.local_path, str(number), os.stat(upload.local_path))
        if not _is_uploadable(top.status):
            raise GpufleetError(f"Cannot upload {top.path}: it is neither a file nor a folder.")
        for entry in _walk(top, ()):
            entries.append(entry)
            size += entry.size
            _check_limits(top.path, entries, size)
    return entries


def _check_limits(path: str, entries: Sequence[_Entry], size: int) -> None:
    """Raises if a job's entries so far, whose last are of the upload at `path`, are too large or many."""
    fix = "Leave some out in a .dstackignore file, or keep data on a volume."
    if size > MAX_BYTES:
        largest = max(entries, key=lambda each: each.size).path
        raise GpufleetError(
            f"Cannot upload {path}: a job's files may take {MAX_BYTES >> 20} MiB. "
            f"The largest so far is {largest}. {fix}"
        )
    if len(entries) > MAX_ENTRIES:
        raise GpufleetError(f"Cannot upload {path}: a job may have {MAX_ENTRIES:,} files. {fix}")


def _walk(entry: _Entry, rules: Rules) -> Iterator[_Entry]:
    yield entry
    if not stat.S_ISDIR(entry.status.st_mode):
        return
    if entry.name.count("/") >= MAX_DEPTH:
        raise GpufleetError(f"Cannot upload {entry.path}: folders may nest {MAX_DEPTH} deep.")
    rules = read_rules(Path(entry.path), entry.name) + rules
    for name in sorted(set(os.listdir(entry.path)) - _ALWAYS_EXCLUDED):
        path = os.path.join(entry.path, name)
        child = _Entry(path, f"{entry.name}/{name}", os.lstat(path))
        if _is_uploadable(child.status) and not _is_excluded(child, rules):
            yield from _walk(child, rules)


def _is_uploadable(status: os.stat_result) -> bool:
    return stat.S_IFMT(status.st_mode) in (stat.S_IFREG, stat.S_IFDIR, stat.S_IFLNK)


def _is_excluded(entry: _Entry, rules: Rules) -> bool:
    folder = stat.S_ISDIR(entry.status.st_mode)
    if folder and any(os.path.exists(os.path.join(entry.path, mark)) for mark in _ENVIRONMENT_MARKERS):
        return True
    return is_ignored(rules, entry.name, folder)
