"""A fleet of three machines for the lifecycle tests, with no cloud and no hosts: a test says what is seen."""

from dataclasses import replace

from gpufleet.model.capacity import AccountRegions, CapacityPlan, Observation
from gpufleet.model.cloud import Account, Machine, Ref
from gpufleet.model.desired import CloudFleet, DesiredState, Job
from gpufleet.model.hardware import Gpu, HostFacts, Shape
from gpufleet.model.nodes import ProbeFailed, ProbeOk, holder
from gpufleet.model.offers import Offer
from gpufleet.model.requirements import Filters, Requirements, Span
from gpufleet.model.runs import JobPlan
from gpufleet.model.tasks import HostReport, TaskReport
from gpufleet.planning.capacity.inputs import CapacityInputs
from gpufleet.planning.capacity.plan import plan_capacity
from gpufleet.planning.jobs.plan import JobInputs, plan_jobs
from gpufleet.planning.jobs.tasks import task_labels
from gpufleet.planning.nodes.discovery import cloud_nodes, should_probe
from gpufleet.planning.offers.filter import OfferSearch

OWNER = "0123456789ab"
SHAPE = Shape(4, 16384, (Gpu("nvidia", "L4", 24576),), disk_gb=100)
OFFER = Offer("aws", "here", "small", SHAPE, 1.0, zones=("here-a",), clusterable=False)
ACCOUNT = Account("aws")
HOUR = 3600


def job(name, **keys):
    return Job(name, Requirements(gpu_count=Span(1, 1)), **{"fingerprint": "one", **keys})


class World:
    """`up` carries out both decisions as the resources would."""

    def __init__(self, *jobs, **fleet):
        self.fleet = CloudFleet(
            "pool", **{"min": 3, "target": 3, "max": 3, **fleet}, filters=Filters(spot_policy="auto")
        )
        self.jobs, self.now, self.bought = list(jobs), 1e6, 0
        self.machines, self.tasks, self.reports = {}, {}, {}  # by id
        self.silent, self.impaired, self.started = set(), set(), []
        self.silence = ProbeFailed("no answer")
        self.decision, self.job_plan = CapacityPlan(), JobPlan()

    def id_of(self, name):
        return next(id for id, machine in self.machines.items() if machine.name == name)

    def node(self, name):
        return next(node for node in self.decision.nodes if node.name == name)

    def host_of(self, job, rank=0):
        return self.id_of(self.job_plan.runs[job].ranks[rank].node)

    def end(self, job, state, rank=0):
        tasks, id = self.tasks[self.host_of(job, rank)], self.job_plan.runs[job].task_id(rank)
        tasks[id] = replace(tasks[id], state=state, reason="" if state == "done" else f"it {state}")

    def running(self):
        return sorted(task.job for tasks in self.tasks.values() for task in tasks.values() if task.active)

    def decide(self):
        wants = DesiredState((ACCOUNT,), (self.fleet,), jobs=tuple(self.jobs))
        nodes = self._nodes(wants)
        impaired = frozenset(self.machines[id].ref for id in self.impaired & self.machines.keys())
        observation = Observation(tuple(nodes), self._sightings(nodes), impaired, shim_version="1")
        situation = CapacityInputs(wants, self.decision, observation, OWNER, {}, self.now)
        decision = plan_capacity(situation, lambda *_: OfferSearch((OFFER,), "1 offer"))
        return replace(decision, territories=(AccountRegions(ACCOUNT, ("here",)),))

    def up(self, later=0):
        self.now += later
        self.decision = decision = self.decide()
        new = [
            self._buy(slot) for order in decision.orders.values() for b in order.batches for slot in b.slots
        ]
        wants = DesiredState(cloud_fleets=(self.fleet,))
        fresh = cloud_nodes(wants, {"aws": ACCOUNT}, new, CapacityPlan(), lambda _: OFFER)
        nodes = (*decision.nodes, *(replace(node, status="idle", reachable=True) for node in fresh))
        finished = {name: run for name, run in decision.runs.items() if run.finished}
        agenda = JobInputs(OWNER, tuple(self.jobs), nodes, finished=finished, unplaced=decision.unplaced)
        probes = self._sightings(
            [node for node in (*self.job_plan.nodes, *nodes) if node.ref.id in self.machines]
        )
        self.job_plan = plan_jobs(agenda, self.job_plan, probes, self.now)
        self._carry_out()
        for node in decision.leaving:
            self.lose(node.ref.id)
        return decision

    def lose(self, id):
        self.machines.pop(id, None)
        self.tasks.pop(id, None)

    def _carry_out(self):
        for place, ids in self.job_plan.stops.items():
            tasks = self.tasks[place.partition(":")[2]]
            tasks.update({id: replace(tasks[id], state="stopped") for id in ids})
        for run in self.job_plan.runs.values():
            for number, rank in enumerate(run.ranks):
                host, id = rank.place.partition(":")[2], run.task_id(number)
                if (
                    rank.state == "assigned"
                    and host not in self.silent
                    and id not in self.tasks.get(host, [id])
                ):
                    self.tasks[host][id] = TaskReport(
                        id, OWNER, run.job, rank.share, "running", task_labels(run, number)
                    )
                    self.started.append(run.job)

    def _buy(self, slot):
        self.bought += 1
        id, address = f"m{self.bought}", f"127.0.0.{self.bought}"
        ref = Ref("aws", "here", "here-a", id)
        self.tasks[id] = {}
        self.machines[id] = Machine(
            ref,
            OWNER,
            "pool",
            slot,
            "t",
            "small",
            OFFER.key,
            "running",
            "me",
            self.now,
            False,
            address,
            address,
            100,
        )
        return self.machines[id]

    def _nodes(self, wants):
        return cloud_nodes(wants, {"aws": ACCOUNT}, self.machines.values(), self.decision, lambda _: OFFER)

    def _sightings(self, nodes):
        probes = {}
        for node in filter(should_probe, nodes):
            id = node.ref.id
            if id in self.silent or id not in self.machines:
                probes[node.uid] = self.silence
                continue
            tasks = tuple(self.tasks[id].values())
            report = HostReport(HostFacts(SHAPE), self.now, "1", True, (holder(OWNER, node.name),), id, tasks)
            probes[node.uid] = ProbeOk(replace(report, **self.reports.get(id, {})), node.route)
        return probes
