"""Random stories of edits, faults and deploys break no promise about runs and machines.

LONG_MODEL=1 runs 1,000 stories in each mode, and any larger number that many.
"""

import os

import pytest

from tests.model.declared import Declared, Job
from tests.model.search import first_failure, play, shortest
from tests.model.stories import stories
from tests.rigs.in_process_project import LEFT_BY_FAILED_PROGRAMS
from tests.rigs.paper_stack import MODES

_LONG = int(os.environ.get("LONG_MODEL") or 0)
EXAMPLES = {0: 50, 1: 1000}.get(_LONG, _LONG)

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings(LEFT_BY_FAILED_PROGRAMS)]
if _LONG:
    pytestmark.append(pytest.mark.timeout(0))


@pytest.mark.parametrize("mode", MODES)
def test_no_job_reruns_without_cause_and_every_stack_converges(mode, tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))  # which `make test` has in memory
    if story := first_failure(stories(mode), EXAMPLES):
        story = shortest(story)
        pytest.fail(f"{play(story)}\nTo see it again: play({story!r})", pytrace=False)


def test_a_node_that_is_off_is_woken_though_its_replacement_has_its_name():
    jobs = {"b": Job(version=1, gpus=4)}
    stack = Declared(mode="Deployment", jobs=jobs, size=(1, 2), gpu="L4", waits=True)
    events = ["sell_out_starts", "switch_gpu", "up", "revert", "break_or_mend_the_archive", "up", "up"]
    assert not play((stack, [(event,) for event in events], 8))
