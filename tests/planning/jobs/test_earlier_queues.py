"""A queue that was stored before queues knew of GPUs' sizes and counts is no change."""

from dataclasses import replace

from gpufleet.model.queues import Block, Layout, Queue, QueueEntry, ShareRequest, TaskArray
from gpufleet.model.tasks import Program
from gpufleet.planning.jobs.queues import changed_entries, entries_with_new_programs
from gpufleet.shim.rules import gpu_count_variables, with_slots


def queue_of(gpu_memory_mib, request, env):
    layout = Layout(tuple(Block((gpu,), (), gpu_memory_mib=gpu_memory_mib) for gpu in range(2)), 1000)
    return Queue(layout, (TaskArray(Program(("true",), env=env), request, (QueueEntry("a", "a"),)),))


EARLIER = queue_of(0, ShareRequest(1), gpu_count_variables(1, 1))
TODAYS = queue_of(81920, ShareRequest(1, least_gpus=1), {})


def test_an_earlier_queue_is_not_sent_again():
    assert changed_entries(EARLIER, TODAYS) == []
    assert entries_with_new_programs(EARLIER, TODAYS) == set()


def test_an_edit_still_reaches_it():
    assert changed_entries(EARLIER, queue_of(81920, ShareRequest(1, (0,), 1), {})) == ["a"]
    assert changed_entries(EARLIER, replace(TODAYS, layout=Layout(TODAYS.layout.blocks[:1], 2000))) == ["a"]
    assert changed_entries(TODAYS, queue_of(81920, ShareRequest(1), {})) == ["a"]
    assert entries_with_new_programs(EARLIER, queue_of(81920, ShareRequest(1), {"KEY": "new"})) == {"a"}


def test_its_hostfile_has_slots_already_and_gets_no_second_count():
    assert with_slots("10.0.0.1 slots=2\n", 2) == "10.0.0.1 slots=2\n"
