"""A claim's note tells other shims whose job holds a GPU, and changes nothing else."""

import getpass
import uuid
from dataclasses import replace

import pytest

from gpufleet.model.tasks import ForeignJob
from gpufleet.shim import claim_notes, claims
from tests.shim.hosts import task


@pytest.fixture
def gpus():
    return [{"index": n, "vendor": "nvidia", "uuid": str(uuid.uuid4()), "bus": "none"} for n in range(3)]


def test_a_note_names_the_job_behind_its_claims_for_as_long_as_they_last(gpus):
    named, unnamed = claims.take(gpus[:2], "theirs"), claims.take(gpus[2:], "older")
    notes = claim_notes.post(named, {"job": "sweep/LR=0.1", "labels": {"stack": "vision/dev"}})
    found = claims.claimed(gpus, ["ours"])
    assert sorted(claim.gpu for claim in found) == [0, 1, 2]
    assert claim_notes.foreign_jobs(found) == [
        {"gpus": [0, 1], "user": getpass.getuser(), "stack": "vision/dev", "job": "sweep/LR=0.1"}
    ]
    claims.release(named + unnamed)
    assert claim_notes.foreign_jobs(claims.claimed(gpus, ["ours"])) == []
    claims.release(notes)


def test_long_and_odd_names_are_cut_and_never_pass_for_a_claim(gpus):
    (other,) = claims.take(gpus[1:2], "theirs")
    lookalike = "\n 1 @" + other.getsockname()[1:].decode()
    other.close()
    held = claims.take(gpus[:1], "theirs")
    held += claim_notes.post(held, {"job": lookalike * 3, "labels": {"stack": "é:" * 50}})
    found = claims.claimed(gpus, ["ours"])
    (job,) = claim_notes.foreign_jobs(found)
    claims.release(held)
    assert [claim.gpu for claim in found] == [0]
    assert job["stack"] == "_" * 32 and job["job"].startswith("__1__gpufleet-gpu-")


@pytest.mark.slow
def test_a_shim_reports_the_job_that_another_shim_runs(two_shims):
    other, host = two_shims(gpus=2)
    other.start(replace(task("a", "sleep 60", owner="stack-b", gpus=(1,)), labels={"stack": "nlp/dev"}))
    assert host.observe().foreign_jobs == (ForeignJob((1,), getpass.getuser(), "nlp/dev", "a"),)
    assert other.observe().foreign_jobs == ()
