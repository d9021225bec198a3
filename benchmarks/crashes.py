"""What is left in the cloud after `kill -9` of an `up` at a random moment, and the next commands."""

import subprocess
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from random import Random
from typing import Any

from benchmarks.report import Row
from benchmarks.stacks import scratch
from gpufleet.model.backends import CLOUDS, capabilities
from tests.rigs.cloud import CloudRig, rig_class, write_catalog
from tests.rigs.cloud_hosts import CloudHosts
from tests.rigs.engine import Project
from tests.rigs.processes import wait_until

KILLS = 50
TOKENLESS_KILLS = 24  # fewer, since these clouds' rate limits are waited out
SEED = 1


def run(kills: int = KILLS, tokenless_kills: int = TOKENLESS_KILLS) -> Iterator[Row]:
    with_tokens = [backend for backend in CLOUDS if capabilities(backend).tokens]
    yield _row(f"Orphans after {kills} kills of an up", with_tokens, kills)
    others = [backend for backend in CLOUDS if backend not in with_tokens]
    yield _row(
        f"Orphans after {tokenless_kills} kills of an up, with no launch tokens", others, tokenless_kills
    )


def _row(case: str, backends: Sequence[str], kills: int) -> Row:
    """Counts the orphans after many kills. The clouds take turns, and so do the two ways to recover."""
    random = Random(SEED)
    orphans = unrecorded = 0
    with ExitStack() as started:
        rigs = [started.enter_context(rig_class(backend)()) for backend in backends]
        windows = [_busy_seconds(rig) for rig in rigs]
        for number in range(kills):
            rig, window = rigs[number % len(rigs)], windows[number % len(rigs)]
            # Squared, to favour the start: an emulator's launch is short, and it is where leaks begin.
            with _killed(rig, window * random.random() ** 2) as project:
                unrecorded += len(rig.machines()) > project.kinds["Instance"]
                orphans += len(_orphans(project, rig, up_first=number // len(rigs) % 2 == 0))
    return Row(
        case,
        str(orphans),
        f"{unrecorded} kills left machines that were not in state",
        "0",
        orphans == 0,
    )


def _fleets(backend: str) -> dict[str, dict[str, Any]]:
    able = capabilities(backend)
    each: dict[str, Any] = {
        "nodes": 4 if able.tokens else 1 if able.launch_seconds else 2,
        "shim": able.containers,
    }
    if not (able.tokens or able.containers):
        each["startup_script"] = "true"  # a cloud may keep it in the account
    cluster = {"placement": "cluster"} if able.clusters else {}
    return {
        "cluster": {**each, **cluster, "resources": {"gpu": "H100:8"}},
        "singles": {**each, "resources": {"gpu": 1}},
    }


@contextmanager
def _stack(rig: CloudRig) -> Iterator[Project]:
    rig.reset()
    rig.raise_quotas().hidden_polls = 1
    volumes = {"data": {"backend": rig.backend, "region": rig.region, "size": "50GB"}}
    with scratch() as folder, ExitStack() as hosts:
        if capabilities(rig.backend).containers:  # such a node always gets a shim
            hosts.enter_context(CloudHosts(rig, folder / "machines"))
        config = {
            "backends": {rig.backend: rig.backend_config()},
            "catalog": write_catalog(folder / "catalog", rig),
            "fleets": _fleets(rig.backend),
            "volumes": volumes if capabilities(rig.backend).volumes else {},
        }
        with Project(folder, config, env=rig.env()) as project:
            yield project


def _start(project: Project, rig: CloudRig) -> subprocess.Popen[bytes]:
    """Returns at its first call that changes something: a kill before that could leak nothing.

    With no tokens it waits for the first launch, or most kills would fall among the paced calls before it.
    """
    engine = project.start_up()
    calls = rig.changes if capabilities(rig.backend).tokens else partial(rig.calls_to, "launch")
    wait_until(lambda: calls() or engine.poll() is not None, "the first change", 300)
    assert calls(), (project.folder / "killed.log").read_text()
    return engine


def _busy_seconds(rig: CloudRig) -> float:
    """Returns the time from an undisturbed `up`'s first change to its last."""
    with _stack(rig) as project:
        engine = _start(project, rig)
        seen_at: dict[int, float] = {}  # by the number of changes

        def has_ended() -> bool:
            seen_at.setdefault(len(rig.changes()), time.monotonic())
            return engine.poll() is not None

        wait_until(has_ended, "the end of the up", 300)
        assert engine.returncode == 0, (project.folder / "killed.log").read_text()
        return max(seen_at.values()) - min(seen_at.values())


@contextmanager
def _killed(rig: CloudRig, after: float) -> Iterator[Project]:
    while True:
        with _stack(rig) as project:
            engine = _start(project, rig)
            with suppress(subprocess.TimeoutExpired):
                engine.wait(after)
            if engine.poll() is None:
                project.kill(engine)
                yield project
                return
        after /= 2  # this run was quicker, and had ended


def _orphans(project: Project, rig: CloudRig, up_first: bool) -> set[str]:
    """Machines that `up` leaves outside the stack, and anything at all that `destroy` leaves."""
    strays = set()
    if up_first:
        project.up()
        listed = {node["instance_id"] for node in project.nodes.values()}
        assert len(listed) == sum(fleet["nodes"] for fleet in _fleets(rig.backend).values())
        strays = {machine.id for machine in rig.machines()} - listed
    project.destroy()
    return strays | {thing.id for thing in rig.everything()}
