"""What the user of a story has written: a cloud fleet `pool`, a fleet `lab` of own hosts, and jobs."""

from dataclasses import dataclass, field

from tests.rigs.paper_bucket import PaperBucket
from tests.rigs.paper_stack import HOUR, WAIT, ssh_fleet

GPUS = 4  # on every node
OWN_HOSTS = 2
IDLE_DURATION = HOUR
BOOT_TIMEOUT = 600
MAX_DURATION = 3 * HOUR // 2


@dataclass(frozen=True)
class Job:
    version: int = 1
    gpus: int = GPUS
    nodes: int = 1
    volume: bool = False
    fleet: str | None = None
    priority: int = 0
    retry: bool = False
    max_duration: bool = False
    after: str | None = None

    @property
    def command(self):
        """Has all that is in the job's fingerprint, so that a host's books tell what a task runs."""
        return f"train --version {self.version} --gpus {self.gpus} --nodes {self.nodes}" + (
            " --data" * self.volume
        )

    def may_use(self, fleet):
        return self.fleet in (None, fleet) and not (self.volume and fleet == "lab")

    def keys(self):
        optional = {
            "volumes": self.volume and ["data:/data"],
            "fleets": self.fleet,
            "priority": self.priority,
            "retry": self.retry,
            "max_duration": self.max_duration and MAX_DURATION,
            "after": self.after,
        }
        return {
            "commands": [self.command],
            "resources": {"gpu": f"{self.gpus}.."},
            "nodes": self.nodes,
            **{key: value for key, value in optional.items() if value},
        }

    def __str__(self):
        extras = [
            f"on {self.fleet}" * bool(self.fleet),
            "urgent" * bool(self.priority),
            "retry" * self.retry,
            "max_duration" * self.max_duration,
            f"after {self.after}" * bool(self.after),
        ]
        return ", ".join(filter(None, [f"`{self.command}`", *extras]))


@dataclass(frozen=True)
class Declared:
    mode: str
    jobs: dict = field(default_factory=dict)
    size: tuple = (0, 2)  # the pool's least and most nodes
    gpu: str = "L4"
    cluster: bool = False
    waits: bool = False  # the pool has a `retry`
    sends: bool = False  # its nodes have an identity, with which they send their runs to the archive
    spot: bool = False
    blocks: int | str = 1  # of both fleets
    hosts: frozenset = frozenset()  # the numbers of the lab's hosts
    env: int = 0  # the value of the lab's variable, which it lacks at 0

    @property
    def buys_for_jobs(self):
        return self.mode == "Deployment"

    @property
    def target(self):
        """How many nodes the pool is told to buy, jobs aside."""
        return self.size[0] if self.buys_for_jobs else self.size[1]

    def is_valid(self):
        """Returns whether every job fits the nodes that the stack is sure to have or may buy."""
        jobs = self.jobs.values()
        pool = self.size[1] if self.buys_for_jobs else self.size[0]
        return (
            sum(job.volume for job in jobs) <= self.buys_for_jobs
            and not any(job.volume and job.nodes > 1 for job in jobs)
            and all(not j.after or (j.after in self.jobs and j.after < name) for name, j in self.jobs.items())
            and all(self.has_room(job, pool, len(self.hosts)) for job in jobs)
        )

    def has_room(self, job, in_pool, in_lab):
        """Returns whether the job fits, given that many empty nodes."""
        return (job.may_use("lab") and in_lab >= job.nodes) or (
            job.may_use("pool") and in_pool >= job.nodes and (self.cluster or job.nodes == 1)
        )

    def config(self, own_hosts, region):
        pool = {
            "nodes": {"min": self.size[0], "target": self.target, "max": self.size[1]},
            "resources": {"gpu": f"{self.gpu}:{GPUS}"},
            "blocks": self.blocks,
            "idle_duration": IDLE_DURATION,
            "placement": "cluster" if self.cluster else "any",
            "retry": self.waits and WAIT,
            "spot_policy": "spot" if self.spot else "on-demand",
        }
        if self.sends:
            pool["iam_instance_profile"] = "trainer"
        if self.buys_for_jobs:
            del pool["nodes"]["target"]
        config = {"fleets": {"pool": pool}, "jobs": {name: job.keys() for name, job in self.jobs.items()}}
        config |= {"archive": PaperBucket.location, "timeouts": {"boot": BOOT_TIMEOUT}}
        if self.hosts:
            listed = (own_hosts[number] for number in sorted(self.hosts))
            env = {"SETTING": str(self.env)} if self.env else {}
            config["fleets"]["lab"] = ssh_fleet(*listed, blocks=self.blocks, placement="cluster", env=env)
        if self.buys_for_jobs:
            used = any(job.volume for job in self.jobs.values())
            volume = {"backend": "aws", "region": region, "size": "10GB", "retain": False}
            config["volumes"] = {"data": volume} if used else {}
        return config

    def facts(self):
        """Returns each setting in words, by its name."""
        return {
            "pool's nodes": f"{self.size[0]}..{self.size[1]}" + " in a cluster" * self.cluster,
            "pool's GPU": self.gpu + ", spot" * self.spot,
            "pool's identity": "set" if self.sends else "none",
            "pool's retry": "on" if self.waits else "off",
            "blocks": str(self.blocks),
            "lab's hosts": ", ".join(f"own-{number}" for number in sorted(self.hosts)) or "none",
            "lab's env": f"SETTING={self.env}" if self.env else "empty",
            **{f"job {name}": str(job) for name, job in self.jobs.items()},
        }
