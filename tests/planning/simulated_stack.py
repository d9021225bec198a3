"""A stack with one fleet and no cloud or hosts, in which a test says what the planners observe."""

from dataclasses import replace

from gpufleet.model.capacity import AccountRegions, CapacityPlan, Observation
from gpufleet.model.cloud import Account, Machine, Ref
from gpufleet.model.desired import CloudFleet, DesiredState, Job
from gpufleet.model.hardware import Gpu, HostFacts, Shape
from gpufleet.model.job_plan import JobInputs, JobPlan
from gpufleet.model.nodes import ProbeFailed, ProbeOk, holder
from gpufleet.model.offers import Offer
from gpufleet.model.requirements import Filters, Requirements, Span
from gpufleet.model.tasks import HostReport, TaskReport
from gpufleet.planning.capacity.inputs import CapacityInputs
from gpufleet.planning.capacity.plan import plan_capacity
from gpufleet.planning.jobs.plan import plan_jobs
from gpufleet.planning.jobs.progress import with_reports
from gpufleet.planning.jobs.tasks import task_labels
from gpufleet.planning.nodes.discovery import cloud_nodes, should_probe
from gpufleet.planning.offers.filter import OfferSearch
from gpufleet.views.outputs import job_outputs

OWNER = "0123456789ab"
SHAPE = Shape(4, 16384, (Gpu("nvidia", "L4", 24576),), disk_gb=100)
OFFER = Offer("aws", "here", "small", SHAPE, 1.0, zones=("here-a",), clusterable=False)
ACCOUNT = Account("aws")
HOUR = 3600


def job(name, **keys):
    return Job(name, Requirements(gpu_count=Span(1, 1)), **{"fingerprint": "one", **keys})


class SimulatedStack:
    """Machines and their tasks. `up` makes both plans, and carries them out as the resources would."""

    def __init__(self, *jobs, **fleet):
        self.fleet = CloudFleet(
            "pool", **{"min": 3, "target": 3, "max": 3, **fleet}, filters=Filters(spot_policy="auto")
        )
        self.jobs, self.now, self.bought = list(jobs), 1e6, 0
        self.machines, self.tasks, self.reports = {}, {}, {}  # by id
        self.unreachable, self.impaired, self.started = set(), set(), []
        self.probe_failure = ProbeFailed("no answer")
        self.plan, self.job_plan = CapacityPlan(), JobPlan()

    def id_of(self, name):
        return next(id for id, machine in self.machines.items() if machine.name == name)

    def node(self, name):
        return next(node for node in self.plan.nodes if node.name == name)

    def host_of(self, job, rank=0):
        return self.id_of(self.job_plan.runs[job].ranks[rank].node)

    def end(self, job, state, rank=0):
        tasks, id = self.tasks[self.host_of(job, rank)], self.job_plan.runs[job].task_id(rank)
        tasks[id] = replace(tasks[id], state=state, reason="" if state == "done" else f"it {state}")

    def shown(self, job):
        """Returns the job's status and reason in the outputs."""
        output = job_outputs(self.job_plan)[job]
        return output["status"], output["reason"]

    def running(self):
        return sorted(task.job for tasks in self.tasks.values() for task in tasks.values() if task.active)

    def plan_capacity(self):
        desired = DesiredState((ACCOUNT,), (self.fleet,), jobs=tuple(self.jobs))
        nodes = self._nodes(desired)
        impaired = frozenset(self.machines[id].ref for id in self.impaired & self.machines.keys())
        observation = Observation(tuple(nodes), self._probes(nodes), impaired, shim_version="1")
        inputs = CapacityInputs(desired, self.plan, observation, OWNER, {}, self.now, self.job_plan.record)
        plan = plan_capacity(inputs, lambda *_: OfferSearch((OFFER,), "1 offer"))
        return replace(plan, territories=(AccountRegions(ACCOUNT, ("here",)),))

    def up(self, later=0):
        self.now += later
        self.plan = plan = self.plan_capacity()
        new = [self._buy(slot) for order in plan.orders.values() for b in order.batches for slot in b.slots]
        desired = DesiredState(cloud_fleets=(self.fleet,))
        fresh = cloud_nodes(desired, {"aws": ACCOUNT}, new, CapacityPlan(), lambda _: OFFER)
        nodes = (*plan.nodes, *(replace(node, status="idle", reachable=True) for node in fresh))
        ended = tuple(node.uid for node in plan.leaving if not node.registered)
        inputs = JobInputs(
            OWNER,
            tuple(self.jobs),
            nodes,
            plan.leaving,
            ended,
            placements=plan.placements,
            unplaced=plan.unplaced,
        )
        probes = self._probes([node for node in (*nodes, *plan.leaving) if node.uid not in ended])
        self.job_plan = plan_jobs(inputs, replace(self.job_plan, record=plan.record), probes, self.now)
        self._carry_out()
        for node in plan.leaving:
            self.lose(node.ref.id)
        return plan

    def lose(self, id):
        self.machines.pop(id, None)
        self.tasks.pop(id, None)

    def _carry_out(self):
        for uid, ids in self.job_plan.stops.items():
            tasks = self.tasks[uid.partition(":")[2]]
            tasks.update({id: replace(tasks[id], state="stopped", stopped_by="deploy") for id in ids})
            self.job_plan = with_reports(self.job_plan, self.jobs, {uid: tuple(tasks.values())}, OWNER)
        for run in self.job_plan.runs.values():
            for rank, allocation in enumerate(run.ranks):
                host, id = allocation.place.partition(":")[2], run.task_id(rank)
                if (
                    allocation.state == "assigned"
                    and host not in self.unreachable
                    and id not in self.tasks.get(host, [id])
                ):
                    self.tasks[host][id] = TaskReport(
                        id, OWNER, run.job, allocation.share, "running", task_labels(run, rank)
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

    def _nodes(self, desired):
        return cloud_nodes(desired, {"aws": ACCOUNT}, self.machines.values(), self.plan, lambda _: OFFER)

    def _probes(self, nodes):
        probes = {}
        for node in filter(should_probe, nodes):
            id = node.ref.id
            if id in self.unreachable or id not in self.machines:
                probes[node.uid] = self.probe_failure
                continue
            tasks = tuple(self.tasks[id].values())
            report = HostReport(HostFacts(SHAPE), self.now, "1", True, (holder(OWNER, node.name),), id, tasks)
            probes[node.uid] = ProbeOk(replace(report, **self.reports.get(id, {})), node.route)
        return probes


def deployed(*jobs, **fleet):
    """Returns a stack after two `up`s, so that its nodes and jobs have all been observed."""
    stack = SimulatedStack(*jobs, **fleet)
    stack.up()
    stack.up(60)
    return stack
