"""What counts as an edit, whose faults fail a preview."""

import pytest

from gpufleet.model.cloud import Account
from gpufleet.model.desired import CloudFleet, DesiredState, Job
from gpufleet.model.requirements import Filters
from gpufleet.planning.capacity.edits import fleet_was_edited, jobs_touched_by_edits


def stack(*backends):
    filters = Filters(backends=backends)
    return DesiredState(
        accounts=(Account("aws"), Account("gcp")),
        cloud_fleets=(CloudFleet("pool", filters=filters),),
        jobs=(Job("train", filters=filters),),
    )


@pytest.mark.parametrize(
    ("stored", "today", "is_edit"),
    [
        (["aws"], ["runpod", "aws"], False),  # an upgrade, from a release that left runpod out
        (["aws"], ["aws", "gcp"], True),
        (["aws", "gcp"], ["aws"], True),
    ],
)
def test_a_filter_is_edited_only_in_the_clouds_that_the_stack_declares(stored, today, is_edit):
    before, desired = stack(*stored), stack(*today)
    assert fleet_was_edited("pool", desired, before) == is_edit
    assert jobs_touched_by_edits(desired, before, {}) == ({"train"} if is_edit else set())
