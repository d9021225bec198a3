"""Random stories of edits, faults and deploys break no promise about runs and machines.

LONG_MODEL=1 runs 2,000 stories in each mode, and any larger number that many.
"""

import os
import tempfile

import pytest
from hypothesis import Phase, given, settings

from tests.model.stories import stories
from tests.model.world import World
from tests.rigs.in_process_project import LEFT_BY_FAILED_PROGRAMS
from tests.rigs.paper_stack import MODES

_LONG = int(os.environ.get("LONG_MODEL") or 0)
EXAMPLES = {0: 50, 1: 2000}.get(_LONG, _LONG)

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings(LEFT_BY_FAILED_PROGRAMS)]
if _LONG:
    pytestmark.append(pytest.mark.timeout(0))


@pytest.mark.parametrize("mode", MODES)
def test_no_job_reruns_without_cause_and_every_stack_converges(mode):
    @settings(max_examples=EXAMPLES, phases=[Phase.generate, Phase.shrink], report_multiple_bugs=False)
    @given(stories(mode))
    def holds(story):
        declared, steps, seed = story
        with tempfile.TemporaryDirectory() as folder:
            world = World(folder, declared, seed)
            for step in [*steps, ("converge",), ("destroy",)]:
                world.take(*step)

    holds()
