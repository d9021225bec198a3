"""A project on the in-process engine with paper clouds and paper hosts, where an operation is cheapest."""

from concurrent.futures import Executor, Future
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from unittest.mock import patch

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from gpufleet.archive.store import Archive
from gpufleet.clouds.errors import AccessDenied
from gpufleet.hosts.probe import probe_hosts
from gpufleet.hosts.ssh.keys import openssh_text
from gpufleet.model.hardware import Gpu, Shape
from gpufleet.views.status import current_status
from tests.rigs.engine import PROGRAM
from tests.rigs.in_process_project import InProcessProject
from tests.rigs.memory_cloud import FakeClock
from tests.rigs.paper_bucket import PaperBucket
from tests.rigs.paper_cloud import PaperCloud
from tests.rigs.paper_hosts import PaperHosts

# It reads the same keys as `from_config()`, and has the same outputs but for volumes and the cost.
COMPONENTS = """\
import pulumi

from pulumi_gpufleet import Fleet, Scheduler, ShimDeploy

config = pulumi.Config("gpufleet")
clouds = {"backends": config.get_object("backends"), "catalog": config.get("catalog")}
written = config.get("archive")
archive = {"archive": config.get_object("archive") if (written or "").startswith("{") else written}
fleets = {
    name: Fleet(name, keys, **clouds, **archive) if "nodes" in keys else ShimDeploy(name, keys, **archive)
    for name, keys in config.get_object("fleets").items()
}
jobs = {"jobs": config.get_object("jobs"), "default_image": config.get("default_image")}
work = Scheduler("work", fleets=list(fleets.values()), **jobs)
pulumi.export("fleets", {name: {"nodes": fleet.nodes} for name, fleet in fleets.items()})
pulumi.export("jobs", work.jobs)
"""
PROGRAMS = {"Deployment": PROGRAM, "Scheduler": COMPONENTS}
MODES = tuple(PROGRAMS)
HOUR = 3600
ONE_UNTIL_IDLE = {"min": 0, "target": 1, "max": 1}  # as `nodes`, it buys one in either mode
WAIT = {"on_events": ["no-capacity"], "duration": 60}  # as a fleet's `retry`


class PaperStack(InProcessProject):
    """`mode` names the component that has the jobs. Time passes only by waiting, and calls have one order."""

    def __init__(self, folder, mode, backends=("aws",), random=None, hosts=None):
        self.hosts = hosts or PaperHosts(clock=FakeClock())
        self.clouds = {backend: PaperCloud(self.hosts, backend) for backend in backends}
        self.mode, self.cloud = mode, self.clouds[backends[0]]
        self.bucket = self.hosts.bucket = PaperBucket(self.hosts.clock)  # used if `archive` names it
        super().__init__(
            folder,
            program=PROGRAMS[mode],
            clock=self.hosts.clock,
            connect=lambda account, _: self.clouds[account.backend],
            open_transport=self.hosts.connect,
            random=random,
        )
        # Each variable is set and unset at every operation.
        self.env = {name: self.env[name] for name in ("HOME", "XDG_STATE_HOME")}
        self._scratch = self.folder / "tmp"  # each step writes a file, and tests' folders may be in memory
        self._scratch.mkdir(exist_ok=True)
        (self.root / "key").write_text(openssh_text(Ed25519PrivateKey.generate()))
        for cloud in self.clouds.values():
            cloud.write_catalog(self.folder)
        self.config |= {
            "backends": {backend: {"regions": [cloud.region]} for backend, cloud in self.clouds.items()},
            "catalog": str(self.folder),
            "fleets": {},
            "jobs": {},
        }

    def add_own_host(self, gpus=4):
        """Returns the shim of a new host, for `ssh_fleet`."""
        number = 1 + sum(shim.machine.address.startswith("192.0.2.") for shim in self.hosts.shims.values())
        shape = Shape(8 * gpus, 32768 * gpus, tuple(Gpu("nvidia", "A10", 24576, i) for i in range(gpus)))
        return self.hosts.add_host(f"192.0.2.{number}", shape)

    def tasks(self, job):
        """Returns the job's active tasks."""
        return [task for task in self.hosts.history if task.job == job and task.active]

    def finish(self, job):
        """Has all of the job's ranks exit with 0."""
        assert self.tasks(job), f"job {job} does not run"
        for task in self.tasks(job):
            task.exit()

    def machines(self, fleet):
        """Returns the shims of the fleet's machines that have not ended."""
        clouds = self.clouds.values()
        return [cloud.shims[vm.ref.id] for cloud in clouds for vm in cloud.live() if vm.fleet == fleet]

    @property
    def purchases(self):
        """How many machines were ever bought."""
        return sum(len(cloud.vms) for cloud in self.clouds.values())

    @property
    def statuses(self):
        return {name: job["status"] for name, job in self.jobs.items()}

    @property
    def archive(self):
        """The archive that the last `up` had, if that is a folder."""
        settings = self.deployed.fleet_components[0].desired.archive
        return Archive(replace(settings, location=settings.location or str(self.archive_folder)), self.root)

    def archived(self):
        """Returns the log of each archived task, by its id."""
        archive, owner = self.archive, self.deployed.job_components[0].inputs.owner
        return {id_: b"".join(archive.log(record)) for id_, record in archive.all_records(owner).items()}

    def live_status(self):
        """Returns the nodes and the outputs that `gpufleet status` would show."""
        deployed = self.deployed
        probes = probe_hosts([node for _, node in deployed.nodes.values()], {}, 1, self.hosts.connect)
        return current_status(deployed, probes, self.clock.now())

    def pass_time(self, seconds):
        super().pass_time(seconds)
        self.hosts.catch_up()

    @contextmanager
    def outage(self, backend="aws"):
        """Has the cloud refuse every call."""

        def deny(call):
            raise AccessDenied(f"{backend}: the login has expired")

        with patch.object(self.clouds[backend], "before_call", deny):
            yield

    def _operate(self, command, *flags):
        has_bucket = self.config.get("archive") == self.bucket.location
        bucket = self.bucket.in_place_of_real_ones() if has_bucket else nullcontext()
        scratch = patch("tempfile.tempdir", str(self._scratch))
        with patch("gpufleet.parallel.ThreadPoolExecutor", _OneAtATime), bucket, scratch:
            return super()._operate(command, *flags)


def job(gpu="1..", **keys):
    return {"commands": ["train"], "resources": {"gpu": gpu}, **keys}


def cloud_fleet(nodes, gpu="L4:1", **keys):
    return {"nodes": nodes, "resources": {"gpu": gpu}, "idle_duration": HOUR, **keys}


def ssh_fleet(*shims, **keys):
    hosts = [shim.machine.address for shim in shims]
    return {"ssh_config": {"user": "me", "identity_file": "key", "hosts": hosts}, **keys}


class _OneAtATime(Executor):
    def __init__(self, *_, **__):
        pass

    def submit(self, function, /, *args, **keywords):
        future = Future()
        try:
            future.set_result(function(*args, **keywords))
        except Exception as error:
            future.set_exception(error)
        return future
