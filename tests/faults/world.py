"""A stack on one emulated cloud, and what must hold of it.

It has two nodes with jobs, and a cluster and a volume where the cloud has those.
"""

import re
from contextlib import contextmanager
from random import Random

from gpufleet.model.backends import capabilities
from tests.rigs.in_process_project import InProcessProject, SkippingClock
from tests.rigs.paper_hosts import PaperHosts

JOBS = ["keeper", "other"]
NODES = 2


class World:
    """The seed chooses how far the cloud's listings lag, and the order of independent deletes."""

    def __init__(self, rig, folder, catalog, seed):
        random = Random(seed)
        rig.reset()
        rig.hidden_polls, rig.boot_polls, rig.terminate_polls = (random.choice([0, 0, 2]) for _ in range(3))
        self.rig, self.clock = rig, SkippingClock(self._count_as_listing)
        rig.clock, self.capabilities = self.clock, capabilities(rig.backend)
        self.hosts = PaperHosts(rig, self.clock)
        config = {
            "backends": {rig.backend: {**rig.backend_config(), "regions": [rig.region]}},
            "catalog": catalog,
            **self._declared(),
        }
        self.project = InProcessProject(
            folder, config, clock=self.clock, open_transport=self.hosts.connect, random=random
        )
        self.text = ""  # of the last operation

    def _declared(self):
        rig, able = self.rig, self.capabilities
        fleet = {"nodes": NODES, "blocks": "auto", "resources": {"gpu": f"{rig.cluster_type.gpu_name}:8"}}
        keeper = {"commands": ["keep"], "resources": {"gpu": 4}}
        other = {"commands": ["train"], "resources": {"gpu": 8}}
        volumes = {}
        if able.clusters:
            fleet["placement"] = "cluster"
        if able.volumes:
            volumes["data"] = {"backend": rig.backend, "region": rig.region, "size": "50GB"}
            keeper["volumes"] = ["data:/data"]
        if able.containers:
            del fleet["blocks"]
            keeper["resources"]["gpu"] = 8
            keeper["image"] = other["image"] = rig.container_image
            other["registry_auth"] = {"username": "reader", "password": "of-the-registry"}
        return {"fleets": {"train": fleet}, "volumes": volumes, "jobs": {"keeper": keeper, "other": other}}

    def _count_as_listing(self):
        """Counts a pause as a listing, since the emulator counts its delays in those."""
        self.rig.polls += 1

    def up(self):
        """Returns the error that ended it, or None, as `destroy` does."""
        return self._error_of(self.project.up(fails=None))

    def destroy(self):
        return self._error_of(self.project.destroy(fails=None))

    def _error_of(self, outcome):
        self.text = outcome.text
        return outcome.text[outcome.text.index("error: ") :] if outcome.status else None

    @contextmanager
    def disturbed(self, kind, number, op=None):
        """Gives a function that tells whether the run got as far as the fault.

        "crash" kills the run just after that changing call took effect, and "unrecorded" just after that
        step of the engine did. The other kinds are the emulator's. With `op`, only calls of that name count.
        """
        if kind == "unrecorded":
            self.project.applied = []
            struck = lambda: len(self.project.applied) >= number  # noqa: E731
        else:
            fault = self.rig.inject("lose" if kind == "crash" else kind, op, nth_change=number)
            struck = lambda: fault.hits > 0  # noqa: E731
        if kind in ("crash", "unrecorded"):
            # A thread cannot be killed, so whatever the run still tries is refused.
            self.rig.inject("deny", times=None).strikes = lambda call: struck()
            self.project.is_killed = self.hosts.is_cut_off = struck
        yield struck
        self.rig.clear_faults()
        self.project.is_killed = self.hosts.is_cut_off = lambda: False

    def disturb_every_first_try(self, kind):
        """Returns the changing calls that were struck, as they come."""
        struck = set()

        def strikes(call):
            key = call.action, repr(call.params)
            if call.op == "launch" and not self.capabilities.tokens:  # its next try has other marks
                key = call.action, re.search(r"(?P<slot>\d+):[0-9a-f]{32}:", repr(call.params))["slot"]
            first = call.changing and key not in struck
            if first:
                struck.add(key)
            return first

        self.rig.inject(kind).strikes = strikes
        return struck

    def assert_converged(self):
        rig = self.rig
        assert [machine.state for machine in rig.machines()] == ["running"] * NODES
        running = self.hosts.running()
        assert sorted(job for _, job in running) == JOBS
        if self.capabilities.clusters:
            (group,) = rig.groups()
            assert {machine.group for machine in rig.machines()} == {group.id}
        if self.capabilities.volumes:
            (disk,) = rig.disks()
            assert {machine.zone for machine in rig.machines()} == {disk.zone}
            assert list(disk.attachments) == [machine for machine, job in running if job == "keeper"]
        owned = " ".join(r.outputs["__args"] for r in self.project.records if r.name.startswith("Instance"))
        assert all(machine.id in owned for machine in rig.machines())

    def assert_empty(self):
        assert self.rig.everything() == []
        assert self.project.state == []
