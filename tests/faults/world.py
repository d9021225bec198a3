"""A stack with a cluster, a volume and jobs on one emulated cloud, and what must hold of it."""

from contextlib import contextmanager
from random import Random

from gpufleet.resources.support.session import Session
from tests.rigs.paper_hosts import PaperHosts
from tests.rigs.small_engine import SmallEngine

JOBS = ["keeper", "other"]
NODES = 2


class World:
    """The seed chooses how far the cloud's listings lag, and the order of independent deletes."""

    def __init__(self, rig, catalog, seed, clock):
        random = Random(seed)
        rig.reset()
        rig.hidden_polls, rig.boot_polls, rig.terminate_polls = (random.choice([0, 0, 2]) for _ in range(3))
        fleet = {"nodes": NODES, "placement": "cluster", "blocks": "auto", "resources": {"gpu": "H100:8"}}
        config = {
            "backends": {rig.backend: {**rig.backend_config(), "regions": [rig.region]}},
            "catalog": catalog,
            "fleets": {"train": fleet},
            "volumes": {"data": {"backend": rig.backend, "region": rig.region, "size": "20GB"}},
            "jobs": {
                "keeper": {"commands": ["keep"], "resources": {"gpu": 4}, "volumes": ["data:/data"]},
                "other": {"commands": ["train"], "resources": {"gpu": 8}},
            },
        }
        self.rig, self.hosts = rig, PaperHosts(rig)
        self.engine = SmallEngine(config, random, lambda: Session(clock, open_transport=self.hosts.connect))

    @contextmanager
    def disturbed(self, kind, number):
        """Gives a function that tells whether the run got as far as the fault.

        "crash" kills the run just after that changing call took effect, and "unrecorded" just after that
        step of the engine did. The other kinds are the emulator's.
        """
        if kind == "unrecorded":
            self.engine.steps = []
            struck = lambda: len(self.engine.steps) >= number  # noqa: E731
        else:
            fault = self.rig.inject("lose" if kind == "crash" else kind, nth_change=number)
            struck = lambda: fault.hits > 0  # noqa: E731
        if kind in ("crash", "unrecorded"):
            # A thread cannot be killed, so whatever the run still tries is refused.
            self.rig.inject("deny", times=None).strikes = lambda call: struck()
            self.engine.is_killed = self.hosts.is_cut_off = struck
        yield struck
        self.rig.clear_faults()
        self.engine.is_killed = self.hosts.is_cut_off = lambda: False

    def disturb_every_first_try(self, kind):
        """Returns the changing calls that were struck, as they come."""
        struck = set()

        def strikes(call):
            key = call.action, repr(call.params)
            first = call.changing and key not in struck
            if first:
                struck.add(key)
            return first

        self.rig.inject(kind).strikes = strikes
        return struck

    def assert_converged(self):
        rig = self.rig
        (group,), (disk,) = rig.groups(), rig.disks()
        assert [(m.state, m.group, m.zone) for m in rig.machines()] == [
            ("running", group.id, disk.zone)
        ] * NODES
        running = self.hosts.running()
        assert sorted(job for _, job in running) == JOBS
        assert list(disk.attachments) == [machine for machine, job in running if job == "keeper"]
        owned = " ".join(r.outputs["args"] for r in self.engine.state if r.name.startswith("Instance"))
        assert all(machine.id in owned for machine in rig.machines())

    def assert_empty(self):
        assert self.rig.everything() == []
        assert self.engine.state == []
