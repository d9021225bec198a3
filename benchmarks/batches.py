"""How long a batch of the trace's jobs takes with host queues, in simulated time.

Deploys run the real program and planners, and the hosts start jobs by the shim's own rule. The reference is a
controller with one queue for all hosts, which runs our scheduler the moment that any job ends.
"""

import heapq
import json
import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import count
from statistics import mean

from benchmarks import stacks, trace
from benchmarks.report import NOT_RUN, Row, data_folder
from gpufleet.model.desired import Job
from gpufleet.model.hardware import Gpu, Shape
from gpufleet.model.placement import Host, Problem, UsedShare
from gpufleet.scheduler.solve import solve
from tests.rigs.paper_stack import HOUR, PaperStack, ssh_fleet

HOSTS = 4
SHAPE = Shape(128, 786432, tuple(Gpu("nvidia", "G3", 16384, index) for index in range(8)))  # as in the trace
BATCHES = {400: 5, 1000: 3}  # how many of each size
# A stack file can't hold 1,000 jobs.
_PROGRAM = """
import json
from pulumi_gpufleet import Deployment

with open("stack.json") as file:
    Deployment("gpufleet", json.load(file))
"""


def run() -> Iterator[Row]:
    data = data_folder()
    if data is None:
        yield Row("Batches", f"{NOT_RUN}set GPUFLEET_DATA")
        return
    for size, samples in BATCHES.items():
        batches = [trace.batch(data, size, seed, 4 * HOUR) for seed in range(samples)]
        references = [with_a_controller(batch) for batch in batches]
        for words, interval, most in (("one deploy", math.inf, 1.1), ("half-hourly deploys", HOUR / 2, 1.02)):
            times = [with_host_queues(batch, interval) for batch in batches]
            ratio, ratios = (
                mean(times) / mean(references),
                [t / r for t, r in zip(times, references, strict=True)],
            )
            yield Row(
                f"{size:,} trace jobs on {8 * HOSTS} GPUs: {words}",
                f"{mean(times) / HOUR:.1f} h ({ratio:.2f}x; batches {min(ratios):.2f} to {max(ratios):.2f}x)",
                f"a controller: {mean(references) / HOUR:.1f} h",
                f"≤ {most}x",
                ratio <= most,
            )


def with_a_controller(batch: Mapping[Job, int]) -> float:
    """Returns the seconds until the last job ends."""
    hosts = {str(number): Host(str(number), "lab", SHAPE, 8) for number in range(HOSTS)}
    waiting, now = {job.name: job for job in batch}, 0
    ends: list[tuple[int, str, str]] = []
    while waiting:
        solution = solve(Problem(tuple(waiting.values()), tuple(hosts.values())), work=0)
        for name, (placement,) in solution.placements.items():
            host = hosts[placement.node]
            hosts[host.name] = replace(host, held=(*host.held, UsedShare(name, placement.share)))
            heapq.heappush(ends, (now + batch[waiting.pop(name)], name, host.name))
        now, name, node = heapq.heappop(ends)
        hosts[node] = replace(hosts[node], held=tuple(used for used in hosts[node].held if used.job != name))
    return max([now, *(end for end, _, _ in ends)])


def with_host_queues(batch: Mapping[Job, int], interval: float) -> float:
    """Returns the seconds until the last job ends, with a deploy at the start and after each interval."""
    seconds, order = {job.name: duration for job, duration in batch.items()}, count()
    with stacks.scratch() as folder:
        stack = PaperStack(folder, "Deployment")
        clock, ends = stack.hosts.clock, []
        stack.hosts.on_start = lambda t: heapq.heappush(ends, (clock.now() + seconds[t.job], next(order), t))
        shims = [stack.hosts.add_host(f"192.0.2.{number}", SHAPE) for number in range(1, HOSTS + 1)]
        config = {"fleets": {"lab": ssh_fleet(*shims, blocks=8)}, "jobs": trace.job_keys(batch)}
        (stack.root / "stack.json").write_text(json.dumps(config))
        (stack.root / "__main__.py").write_text(_PROGRAM)
        began = next_deploy = clock.now()
        while ends or next_deploy == began:
            if not ends or next_deploy < ends[0][0]:
                clock.sleep(next_deploy - clock.now())
                stack.up()
                next_deploy = next_deploy + interval if len(stack.hosts.history) < len(batch) else math.inf
            else:
                end, _, task = heapq.heappop(ends)
                clock.sleep(end - clock.now())
                task.exit()
        assert sorted(stack.hosts.started) == sorted(seconds), "not every job ran once"
        return clock.now() - began
