"""A release's client and shim on a host where today's code has given out flexible shares."""

from dataclasses import replace

import pytest

from gpufleet.model.queues import Flexible, Queue, ShareRequest
from tests.compat.test_old_shims import deploy, host, release  # noqa: F401
from tests.rigs.gpus import FakeGpus
from tests.shim.hosts import HOLD, HOLDER, NOTE, array, queue

pytestmark = pytest.mark.slow


def test_an_old_stack_and_a_flexible_queue_keep_off_each_others_gpus(release, host):  # noqa: F811
    FakeGpus(host.bin, 2)
    host.install(HOLDER)
    layout = replace(queue(blocks=2, gpus=True).layout, flexible=Flexible(8, 64 * 1024))
    arrays = (
        replace(array("a", NOTE, HOLD), request=ShareRequest(1, suitable=(0,))),
        replace(array(["cpu"], NOTE, HOLD), request=ShareRequest(0)),
        array("b", NOTE, blocks=2),
    )
    host.send(queue=Queue(layout, arrays))
    host.await_states(a="running", cpu="running")
    script = f"""
shim.install('old/node')
try:
    start('rival', 1, 'true', gpus=[0])
except Exception as error:
    print(error)
start('old', 1, {HOLD!r}, gpus=[1])
print(sorted((t.id, t.share.gpus) for t in shim.observe().tasks))
"""
    refusal, seen = deploy(release, host, script).splitlines()
    assert "GPU 0 is held by job a" in refusal
    assert seen == "[('a', (0,)), ('cpu', ()), ('old', (1,))]"

    host.release("a")
    host.await_states(a="done")
    host.send()  # it returns once the dispatcher has made a pass
    assert host.states() == {"a": "done", "cpu": "running", "old": "running", "b": "queued"}
    host.release("old")
    host.await_states(b="done", cpu="running")
    assert host.report("b").share.gpus == (0, 1)
