"""Jobs get what a host really has: its ports, and its kernel's memory."""

from dataclasses import replace

import pytest

from tests.rigs.paper_fixtures import only_a_deployment
from tests.rigs.paper_stack import cloud_fleet, job, ssh_fleet

pytestmark = only_a_deployment


def test_processes_with_one_port_never_run_on_one_host_at_once(stack):
    hosts = [stack.add_own_host(4) for _ in range(2)]
    jobs = {name: job(1, ports=[port]) for name, port in {"a": 8000, "b": "80:8000", "c": 8000}.items()}
    stack.config |= {"fleets": {"lab": ssh_fleet(*hosts, blocks="auto")}, "jobs": jobs}
    assert "cannot be remapped" in stack.up().text
    assert [len(host.active_tasks()) for host in hosts] == [1, 1]
    (host,) = (host for host in hosts if list(host.queued()))
    host.active_tasks()[0].exit()
    assert sorted(task.job for task in stack.hosts.history) == ["a", "b", "c"]


@pytest.mark.parametrize("blocks", [1, "auto", "flexible"])
def test_a_new_nodes_jobs_share_its_kernels_memory_and_not_the_catalogs(stack, blocks):
    def take_the_kernels_part(shim, call):
        shim.shape = replace(
            shim.shape, memory_mib=sizes.setdefault(shim.machine.id, shim.shape.memory_mib - 4000)
        )

    sizes, stack.hosts.before_call = {}, take_the_kernels_part
    fleets = {"pool": cloud_fleet(1, "L4:4", blocks=blocks)}
    stack.config |= {"fleets": fleets, "jobs": {"s": job("1..", matrix={"N": "1..5"})}}
    stack.up()
    (shim,) = stack.machines("pool")
    for _ in range(2):  # as the deploy started them, and with one from the queue
        given = sum(task.share.memory_mib for task in shim.active_tasks())
        assert 0.9 * shim.shape.memory_mib < given <= shim.shape.memory_mib
        shim.active_tasks()[0].exit()
