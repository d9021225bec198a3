"""A task starts only on GPUs that a fresh reading shows to be usable, from a queue or directly."""

from dataclasses import replace

import pytest

from gpufleet.model.queues import Block, Layout, Queue
from gpufleet.model.tasks import Port
from tests.rigs.gpus import FakeGpus
from tests.shim.hosts import HOLD, HOLDER, NOTE, array, queue, task

pytestmark = pytest.mark.slow

OUTSIDER = 1  # a process that exists, and that no shim started


@pytest.fixture
def with_gpus(new_host):
    host = new_host()
    gpus = FakeGpus(host.bin, 2)
    host.install(HOLDER)
    return host, gpus


def test_a_queue_passes_over_gpus_that_became_unusable_while_it_waited(with_gpus):
    host, gpus = with_gpus
    first = array("a", HOLD, blocks=2, priority=2)
    host.send(
        queue=queue(first, array("b", NOTE, blocks=2, priority=1), array("c", NOTE), blocks=2, gpus=True)
    )
    gpus.start_process(0, OUTSIDER, 20000, "python")
    host.release("a")
    host.await_states(c="done")
    assert (host.report("c").share.gpus, host.states()["b"]) == ((1,), "queued")
    gpus.end_processes()
    host.await_states(b="done")

    show = replace(array("ef", 'echo $DSTACK_GPUS_NUM; cat "$DSTACK_MPI_HOSTFILE"'), hostfile="10.0.0.1\n")
    host.send(queue=Queue(Layout((Block((0, 1), ()),)), (array("d", HOLD), show)))
    gpus.ecc_error(0)
    host.release("d")
    host.await_states(e="done", f="done")
    assert host.report("e").share.gpus == host.report("f").share.gpus == (1,)
    assert host.log("f") == "1\n10.0.0.1 slots=1\n"


def test_a_direct_task_is_refused_a_gpu_or_a_port_that_was_taken_since_the_plan(with_gpus):
    host, gpus = with_gpus
    gpus.start_process(0, OUTSIDER, 20000, "python")
    answers = host.send(
        task("late", "true", gpus=(0,)),
        task("web", "sleep 60", gpus=(1,), ports=(Port(8000),)),
        task("twin", "true", ports=(Port(8000),)),
    )
    assert "GPU 0 has failed, or an outside process has taken it" in answers["late"]
    assert answers["twin"] == "job twin cannot start: port 8000 is held by job web"
    assert host.states() == {"web": "running"}
