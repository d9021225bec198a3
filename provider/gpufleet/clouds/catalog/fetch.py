"""Loads the price catalog from a folder of gpuhunt CSV files, or gpuhunt's published ones cached on disk."""

import os
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from gpufleet.clock import SYSTEM_CLOCK, Clock
from gpufleet.clouds.catalog.parse import MAX_BYTES, read_offers
from gpufleet.errors import GpufleetError
from gpufleet.model.backends import capabilities
from gpufleet.model.offers import Offer
from gpufleet.parallel import in_parallel

FRESH_SECONDS = 6 * 3600
DOWNLOAD_TIMEOUT = 10


@dataclass(frozen=True)
class Catalog:
    offers: tuple[Offer, ...] = ()
    notes: tuple[str, ...] = ()  # for the user: how old the prices are


def load_catalog(
    backends: Iterable[str],
    folder: Path | None = None,
    clock: Clock = SYSTEM_CLOCK,
    regions: Mapping[str, Collection[str] | None] | None = None,
) -> Catalog:
    """Returns the backends' offers. `regions`, by backend, saves the work of reading the others' rows."""
    backends = sorted(set(backends))
    folder = folder or catalog_folder_from_environment()
    if folder:
        sources = [(_file_in(folder, backend), "") for backend in backends]
    else:
        sources = in_parallel(lambda backend: _published(backend, clock), backends)
    offers: list[Offer] = []
    for backend, (path, _) in zip(backends, sources, strict=True):
        offers += read_offers(path, backend, (regions or {}).get(backend))
    return Catalog(tuple(offers), tuple(note for _, note in sources if note))


def load_any_catalog(backends: Sequence[str], folder: Path | None) -> Catalog:
    """Returns the offers of those backends whose prices can be had. Raises if that is none of them."""
    folder = folder or catalog_folder_from_environment()
    if folder:
        there = [backend for backend in backends if (folder / file_name(backend)).exists()]
        return load_catalog(there or backends, folder)

    def load(backend: str) -> Catalog | GpufleetError:
        try:
            return load_catalog([backend])
        except GpufleetError as error:
            return error

    found = in_parallel(load, backends)
    loaded = [each for each in found if isinstance(each, Catalog)]
    errors = [each for each in found if isinstance(each, GpufleetError)]
    if not loaded:
        raise errors[0]
    notes = [*(note for each in loaded for note in each.notes), *map(str, errors)]
    return Catalog(tuple(offer for each in loaded for offer in each.offers), tuple(notes))


def catalog_folder_from_environment() -> Path | None:
    folder = os.environ.get("GPUHUNT_CATALOG_DIR")
    return Path(folder) if folder else None


def file_name(backend: str) -> str:
    """Returns the name of the backend's file in a catalog."""
    return f"{capabilities(backend).catalog}.csv"


def _file_in(folder: Path, backend: str) -> Path:
    if not folder.is_dir():
        raise GpufleetError(
            f"The catalog {folder} is not a folder. Name a folder that holds {file_name(backend)}, "
            "or leave the setting out to use gpuhunt's published prices."
        )
    path = folder / file_name(backend)
    if not path.exists():
        raise GpufleetError(
            f"The catalog {folder} has no {path.name}. Add it, or drop the {backend} backend."
        )
    return path


def _published(backend: str, clock: Clock) -> tuple[Path, str]:
    """Returns the cached file, refreshed if it is old, and a note if it could not be."""
    import hashlib

    import platformdirs

    mirror = os.environ.get("GPUHUNT_CATALOG_URL", "").rstrip("/")
    source = hashlib.sha256(mirror.encode()).hexdigest()[:12] if mirror else "gpuhunt"
    path = platformdirs.user_cache_path("gpufleet") / "catalog" / source / file_name(backend)
    age = clock.now() - path.stat().st_mtime if path.exists() else None
    if age is not None and age < FRESH_SECONDS:
        return path, ""
    try:
        _download(mirror, backend, path, clock.now())
    except GpufleetError as error:
        if age is None:
            raise GpufleetError(
                f"Cannot get the {backend} price catalog ({error}), and none is cached. Set gpufleet:catalog "
                f"(or --catalog, or GPUHUNT_CATALOG_DIR) to a folder that holds {file_name(backend)}, "
                "or GPUHUNT_CATALOG_URL to a mirror."
            ) from error
        old = f"{age / 86400:.0f} days" if age >= 2 * 86400 else f"{age / 3600:.0f} hours"
        return path, f"The {backend} prices are {old} old: the catalog could not be refreshed ({error})."
    return path, ""


def _download(mirror: str, backend: str, path: Path, now: float) -> None:
    """Downloads one backend's catalog to `path`.

    gpuhunt's own loader fetches every provider, with no timeout, and keeps nothing on disk.
    """
    import http.client
    import io
    import tempfile
    import urllib.request
    import zipfile
    import zlib

    from gpuhunt._internal.catalog import CATALOG_URL

    def fetch(name: str) -> bytes:
        url = f"{mirror or CATALOG_URL}/{path.stem}/{name}"
        with urllib.request.urlopen(url, timeout=DOWNLOAD_TIMEOUT) as response:
            return bytes(response.read(MAX_BYTES))

    try:
        archive = zipfile.ZipFile(io.BytesIO(fetch(f"{fetch('version').decode().strip()}/catalog.zip")))
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as scratch, archive.open(path.name) as member:
            fresh = Path(scratch, path.name)
            fresh.write_bytes(member.read(MAX_BYTES + 1))
            read_offers(fresh, backend)  # a broken download must not replace a good cache
            os.utime(fresh, (now, now))
            fresh.replace(path)
    except (
        OSError,
        ValueError,
        KeyError,
        http.client.HTTPException,
        zipfile.BadZipFile,
        zlib.error,
    ) as error:
        raise GpufleetError(str(error)) from error
