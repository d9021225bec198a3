"""Seeded random stories on clouds whose nodes are bought with their containers or volumes.

No job starts on a node that doesn't suit it, no busy node is removed, the watcher has a cause whenever an
`up` buys or starts something, and once the mishaps end every job runs.

LONG_MODEL=N runs N stories on each cloud.
"""

import os
from itertools import count
from random import Random

import pytest

from gpufleet.spec.images import dstack_image
from tests.rigs.in_process_project import LEFT_BY_FAILED_PROGRAMS
from tests.rigs.paper_stack import cloud_fleet, job
from tests.rigs.paper_workloads import stack_on
from tests.watch.paper_watch import PaperWatch
from tests.watch.test_causes import causes_of

STORIES, ROUNDS = int(os.environ.get("LONG_MODEL") or 0) or 2, 7

pytestmark = pytest.mark.filterwarnings(LEFT_BY_FAILED_PROGRAMS)


class Story:
    def __init__(self, backend, folder, random):
        self.stack = stack = stack_on(backend, folder)
        self.random, self.watch, self.edited = random, PaperWatch(stack), set()
        volume = {"backend": backend, "region": stack.cloud.region}
        nodes, blocks = random.choice([1, 2, "0..1", "0..2", "1..3"]), random.choice([1, "auto"])
        stack.config |= {
            "fleets": {"pool": cloud_fleet(nodes, random.choice(["L4:1", "L4:4"]), blocks=blocks)},
            "volumes": {"x": {**volume, "size": "50GB"}, "y": {**volume, "size": "51GB"}},
            "jobs": {name: self.random_job(name) for name in "abcd"},
        }
        stack.cloud.on_terminate = self.check_it_is_idle

    def random_job(self, name):
        choose = self.random.choice
        keys = {
            "image": choose([None, "one", "two"]),
            "volumes": choose([None, None, ["x:/data"], ["y:/data"]]),
            "after": choose([None, None, ["a"]]) if name != "a" else None,
            "priority": choose([None, None, 5]),
        }
        return job(**{key: value for key, value in keys.items() if value})

    def active(self):
        return [task for task in self.stack.hosts.history if task.active]

    def check_it_is_idle(self, shim):
        assert not self.standing.get(id(shim)), f"the node of {self.standing[id(shim)]} was terminated"

    def mishap(self):
        stack, step = self.stack, self.random.choice(["end", "end", "edit", "evict", "stock", "wait"])
        if step == "end" and self.active():
            self.random.choice(self.active()).exit()
        elif step == "edit":
            self.edited.add(name := self.random.choice("abcd"))
            stack.config["jobs"][name] = self.random_job(name)
        elif step == "evict" and stack.machines("pool"):
            stack.cloud.preempt(self.random.choice(stack.machines("pool")))
        elif step == "stock":
            stack.cloud.sold_out ^= {"L4"}
        stack.pass_time(4000 if step == "wait" else 5)

    def up(self, killed_at=None, may_fail=True):
        """Runs an `up`, checks what runs where, and returns whether it bought or started something."""
        stack, steps = self.stack, count()
        self.standing = {id(task.shim): task.job for task in self.active() if task.job not in self.edited}
        before = stack.purchases, len(stack.hosts.started)
        stack.is_killed = lambda: killed_at is not None and next(steps) >= killed_at
        outcome = stack.up(fails=None if may_fail else False)
        assert "Traceback" not in outcome.text
        for task in self.active():
            request, wanted = stack.cloud.request_of(task.shim), task.definition.program
            has = {stack.cloud.volumes[disk.id].name for disk in request.disks}
            assert {bind.volume for bind in wanted.binds} <= has
            if request.container:
                assert request.container.image == (wanted.image or dstack_image("base"))
                assert len(task.shim.active_tasks()) == 1
        self.edited = self.edited if outcome.status else set()
        return before != (stack.purchases, len(stack.hosts.started))


@pytest.mark.parametrize("seed", range(STORIES))
@pytest.mark.parametrize("backend", ["runpod", "verda"])
def test_jobs_run_only_where_they_suit_and_all_run_in_the_end(backend, seed, tmp_path):
    random = Random(f"{backend}{seed}")
    story = Story(backend, tmp_path, random)
    stack = story.stack
    story.up(may_fail=False)
    for _ in range(ROUNDS):
        story.mishap()
        if random.random() < 0.2:
            story.up(killed_at=random.randrange(1, 120))
        story.up()
    stack.cloud.sold_out = set()
    story.up(may_fail=False)
    for _ in range(8):
        if not story.active() and {*stack.statuses.values()} == {"done"}:
            break
        for task in story.active():
            task.exit()
        stack.pass_time(5)
        causes = causes_of(story.watch)
        assert not story.up(may_fail=False) or causes
        assert not (causes_of(story.watch) or story.up(may_fail=False))
    assert {*stack.statuses.values()} == {"done"}
    story.standing = {}
    stack.destroy()
    assert (stack.cloud.live(), stack.cloud.volumes) == ([], {})
