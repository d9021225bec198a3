"""What the tests of `gpufleet status` share: its text, and paper hosts that report more than they know."""

import re
from dataclasses import replace

from gpufleet.model.gpu_use import GpuUsage, TaskUsage
from pulumi_gpufleet.cli.status import format_status
from tests.rigs.paper_stack import ssh_fleet


def printed(stack, limit=50):
    """Returns what the command prints, with no colours."""
    return re.sub(r"\x1b\[\d+m", "", "\n".join(format_status(*stack.live_status(), limit)))


def status(stack, limit=50):
    """Returns what the command prints, with single spaces."""
    return re.sub(" +", " ", printed(stack, limit))


def on_own_hosts(stack, jobs, count=1, hosts=(), **keys):
    hosts = hosts or [stack.add_own_host() for _ in range(count)]
    stack.config |= {"fleets": {"lab": ssh_fleet(*hosts, **keys)}, "jobs": jobs}
    stack.up()
    return hosts


def also_report(host, **fields):
    """Lays the fields over the host's reports from now on."""
    host._report = lambda: replace(type(host)._report(host), **fields)


def sampled(task, *readings):
    """Returns a task's usage, given the fields of GpuUsage for each of its first GPUs."""
    gpus = tuple(GpuUsage(gpu, *fields) for gpu, fields in zip(task.share.gpus, readings, strict=False))
    return TaskUsage(task.owner, task.id, gpus)
