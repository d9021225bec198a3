"""dstack and OpenTofu, run beside gpufleet on the same emulator."""

import os
from collections.abc import Generator, Iterator
from pathlib import Path
from statistics import median
from typing import Any

from benchmarks import stacks
from benchmarks.install_peers import DSTACK, DSTACK_VERSION, OPENTOFU, OPENTOFU_VERSION, is_installed
from benchmarks.peers import dstack, opentofu
from benchmarks.peers.emulator import PeersRig
from benchmarks.report import NOT_RUN, Row, data_folder, ratio_row
from benchmarks.stacks import NODES, Launched

_DSTACK, _OPENTOFU = f"dstack {DSTACK_VERSION}", f"OpenTofu {OPENTOFU_VERSION}"
_SMALL_STACK = {
    "backends": {"aws": {"regions": ["us-east-1", "us-west-2"]}},
    "fleets": {"train": {"nodes": 2, "resources": {"gpu": "H100:8"}, "blocks": "auto"}},
    "jobs": {f"job-{gpus}": {"commands": ["true"], "resources": {"gpu": gpus}} for gpus in (1, 2, 4, 8)},
}


def run() -> Iterator[Row]:
    data = data_folder()
    if data is None:
        yield Row("Peers", NOT_RUN + "set GPUFLEET_DATA")
    elif not _network_is_closed():
        yield Row(
            "Peers", NOT_RUN + "they call home, so they need a closed network: `make bench-peers` as root"
        )
    elif not is_installed(DSTACK):
        yield Row("Peers", NOT_RUN + "`make bench-peers` installs them")
    else:
        catalog = data / "catalog"
        yield from _listings(catalog)
        yield from _launches(catalog, "nodes as a cluster", 0.25, placement="cluster")
        ours = yield from _launches(catalog, "nodes", 0.6)
        yield from _beside_opentofu(catalog, ours)


def _network_is_closed() -> bool:
    routes = Path("/proc/net/route")
    return os.geteuid() == 0 and routes.exists() and not routes.read_text().splitlines()[1:]


def _listings(catalog: Path) -> Iterator[Row]:
    with dstack.running(catalog) as peer, stacks.stack({**_SMALL_STACK, "catalog": catalog}, {}) as project:

        def gpufleet(*args: object) -> None:
            done = project.cli(*args)
            assert done.returncode == 0, done.stderr

        theirs, offers, plans = stacks.in_turns(
            lambda: stacks.seconds(peer.offer),
            lambda: stacks.seconds(lambda: gpufleet("offers", "--catalog", catalog)),
            lambda: stacks.seconds(lambda: gpufleet("plan", project.stack_file)),
        )
    for case, times in (("gpufleet offers, three catalogs", offers), ("gpufleet plan, small stack", plans)):
        yield ratio_row(case, median(times), "dstack offer", median(theirs), 0.5)


def _launches(catalog: Path, kind: str, most: float, **keys: Any) -> Generator[Row, None, Launched]:
    def with_dstack() -> Launched:
        with dstack.running(catalog) as peer:
            return peer.launch(NODES, **keys)

    runs = stacks.in_turns(lambda: stacks.launch(PeersRig(), NODES, catalog, **keys), with_dstack)
    ours, theirs = map(stacks.typical, runs)
    yield ratio_row(f"{NODES} {kind}: until all exist", ours.all, _DSTACK, theirs.all, most)
    yield Row(f"{NODES} {kind}: API calls", str(ours.calls), f"{_DSTACK}: {theirs.calls}")
    return ours


def _beside_opentofu(catalog: Path, ours: Launched) -> Iterator[Row]:
    if not is_installed(OPENTOFU):
        yield Row("OpenTofu", NOT_RUN + "installing it needs micromamba, mamba or conda")
        return
    theirs, plan = opentofu.launch_and_plan(NODES)
    with PeersRig() as rig, stacks.bare_fleet(rig, NODES, catalog) as project:
        stacks.up(project, "--skip-preview")
        preview = stacks.idle_preview(project)
    yield ratio_row(f"{NODES} nodes: until all exist", ours.all, _OPENTOFU, theirs.all)
    yield ratio_row(f"{NODES} nodes: whole command", ours.ended, _OPENTOFU, theirs.ended)
    yield Row(f"{NODES} nodes: API calls", str(ours.calls), f"{_OPENTOFU}: {theirs.calls}")
    yield ratio_row(f"{NODES} nodes: preview, no change", preview, _OPENTOFU, plan)
