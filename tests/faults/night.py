"""A stack on one emulated cloud, whose only node has switched itself off after its job failed."""

import os
from contextlib import nullcontext
from unittest.mock import patch

from gpufleet.archive.folders import FolderObjects
from gpufleet.model.backends import identity_key
from gpufleet.shim import identity
from gpufleet.shim.archive_format import LOG, task_folder
from tests.faults.world import World

IDLE_DURATION = 3600


class Night(World):
    crashed_at_stop = False

    def __init__(self, rig, folder, catalog, seed):
        super().__init__(rig, folder, catalog, seed)
        assert self.up() is None
        (self._task,) = self.hosts.history
        if rig.backend == "azure":
            self._task.shim.poweroff = self._deallocate
        self._task.exit(1)
        self.clock.sleep(IDLE_DURATION)
        self.hosts.catch_up()
        assert [machine.state for machine in rig.machines()] == ["stopped"]

    def _declared(self):
        fleet = {"nodes": "0..1", "resources": {"gpu": "H100:8"}, "idle_duration": IDLE_DURATION}
        fleet[identity_key(self.rig.backend)] = self.rig.node_identity
        return {
            "fleets": {"pool": fleet},
            "jobs": {"train": {"commands": ["train"], "resources": {"gpu": 8}}},
        }

    def _deallocate(self):
        settings = self._task.shim.settings
        with self.rig.metadata_service(settings.machine.id) as env, patch.dict(os.environ, env):
            identity.deallocate({"machine": vars(settings.machine), "identity": settings.identity})

    def read_only_archive(self, is_so):
        refusal = PermissionError("it is read-only")
        return patch.object(FolderObjects, "write", side_effect=refusal) if is_so else nullcontext()

    def log_is_archived(self):
        log = self.project.archive_folder / task_folder(self._task.owner, self._task.id) / LOG
        return log.exists() and log.read_bytes() == self._task.log
