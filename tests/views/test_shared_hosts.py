"""What a stack shows of a host that it shares with other stacks, other users and outside processes."""

import re
from dataclasses import replace

import pytest

from gpufleet.model.gpu_use import OutsideProcess
from gpufleet.model.hardware import Gpu, Shape
from gpufleet.model.tasks import ForeignJob, HealthCheck
from gpufleet.shim.gpu_indices import of_slice
from pulumi_gpufleet.tables import format_hardware
from tests.rigs.paper_fixtures import only_a_deployment
from tests.rigs.paper_stack import PaperStack, job
from tests.views.shared_hosts import also_report, on_own_hosts, printed, sampled, status

ESCAPES = "\x1b]0;x\x07<{%fg 1%}>\nforged"


def single_spaced(outcome):
    return re.sub(" +", " ", outcome.text)


@pytest.fixture
def theirs(stack, tmp_path):
    """Another stack, deployed by alice, which can reach the same hosts."""
    (tmp_path / "theirs").mkdir()
    other = PaperStack(tmp_path / "theirs", "Deployment", hosts=stack.hosts)
    other.env["GITHUB_ACTOR"] = "alice"
    return other


@pytest.mark.slow
@only_a_deployment
def test_another_stacks_running_and_queued_jobs_are_shown_with_its_name_and_user(stack, theirs):
    (host,) = on_own_hosts(theirs, {"sweep": job(2, matrix={"N": "1..5"})}, blocks="auto")
    on_own_hosts(stack, {"mine": job(1)}, hosts=[host], blocks="auto")
    also_report(host, usage=(sampled(*stack.tasks("sweep/N=1"), *[(0, 0, (), 900)] * 2),))
    text = status(stack)
    assert "[####] # held by others\n" in text
    assert re.search(r"\nsweep \(2\) running lab-0 alice mine/dev 0-3 0%\? .* unused for 15m00s\n", text)
    assert "\nsweep (3) queued lab-0 alice mine/dev\n" in text
    assert "; it takes turns with sweep (alice's stack mine/dev)\n" in text
    assert "sweep/N=1 (alice's stack mine/dev)" in stack.jobs["mine"]["reason"]

    for task in host.active_tasks():  # as the first release sends them
        labels = {key: value for key, value in task.labels.items() if key not in ("stack", "user")}
        task.report = replace(task.report, labels=labels)
    assert f"\nsweep (2) running lab-0 ? id {task.owner} 0-3 " in status(stack)
    stack.up()
    assert "sweep/N=1 (another stack's)" in stack.jobs["mine"]["reason"]


def test_a_deploy_by_somebody_else_is_no_change(stack):
    stack.env["GITHUB_ACTOR"] = "alice"
    (host,) = on_own_hosts(stack, {"a": job(4, priority=1), "b": job(4)})
    stack.env["GITHUB_ACTOR"] = "bob"
    assert not stack.up().steps
    stack.finish("a")
    host.start_queued()
    assert not stack.up().steps and stack.hosts.started == ["a", "b"]
    assert [task.labels["user"] for task in stack.hosts.history] == ["alice", "alice"]


@only_a_deployment
def test_jobs_of_other_users_shims_are_named_where_they_tell(stack):
    host = stack.add_own_host()
    also_report(host, foreign_gpus=(1, 2), foreign_jobs=(ForeignJob((2,), "carol", "nlp/dev", "tune"),))
    on_own_hosts(stack, {"a": job(4)}, hosts=[host], blocks="auto")
    text = status(stack)
    assert "[.##.] # held by others\n" in text
    assert "\ntune running lab-0 carol nlp/dev 2 ? ? ?\n? running lab-0 ? ? 1 ? ? ?\n" in text
    assert "tune (carol's stack nlp/dev)" in stack.jobs["a"]["reason"]


@pytest.mark.slow
@only_a_deployment
def test_other_peoples_text_stays_text(stack, theirs):
    theirs.env["GITHUB_ACTOR"] = ESCAPES
    (host,) = on_own_hosts(theirs, {"a": job(3)}, blocks="auto")
    host.outside_processes = (OutsideProcess(3, 7, 9000, ESCAPES, ESCAPES),)
    on_own_hosts(stack, {"b": job(1)}, hosts=[host], blocks="auto")
    host.set_drain(ESCAPES)
    for text in printed(stack), stack.preview().text:
        assert "]0;x" in text and not re.search("[\x1b\x07]|<{%|\nforged", text)


def test_a_node_whose_gpu_is_held_from_outside_does_not_look_idle_and_well(stack):
    (host,) = on_own_hosts(stack, {}, blocks="auto")
    host.outside_processes = (OutsideProcess(1, 4242, 20480, "bob", "python"), OutsideProcess(1, 7, 512))
    text = status(stack)
    assert " idle, GPU held healthy 1/4 [.!..] ! outside processes\n" in text
    assert "\nlab-0 1 bob 4242 20GB python\nlab-0 1 ? 7 0.5GB ?\n" in text
    assert "lab-0: no job gets GPU 1, which outside processes hold." in stack.preview().text

    stack.up()
    outputs = stack.outputs
    host.outside_processes = (OutsideProcess(1, 5000, 9000, "bob", "other"), OutsideProcess(1, 8, 600))
    assert not stack.up().steps and stack.outputs == outputs


@only_a_deployment
@pytest.mark.parametrize(
    ("blocks", "drawn"), [("auto", "3/4 [AA.x]"), (2, "1/2 [AA|.x]"), ("flexible", "3/4 [AA.x]")]
)
def test_a_failed_gpu_is_marked_on_a_node_that_stays_open(stack, blocks, drawn):
    host = stack.add_own_host()
    host.health = HealthCheck("failure", "GPU 3 has an ECC error", 1, (3,))
    on_own_hosts(stack, {"a": job(2)}, hosts=[host], blocks=blocks)
    text = status(stack)
    assert f" busy 1 GPU failed {drawn} A a, x failed" in text
    assert "\nlab-0 no job gets GPU 3, which failed; GPU 3 has an ECC error\n" in text
    assert f" busy, 1 GPU failed {drawn[4:]} A a, x failed" in single_spaced(stack.preview())
    assert stack.nodes["lab-0"]["failed_gpus"] == [3]


def test_a_drained_node_says_who_drained_it_and_its_queue_needs_a_deploy(stack):
    (host,) = on_own_hosts(stack, {"a": job(priority=1), "b": job()})
    assert not stack.live_status()[1]["jobs"]["b"]["needs_deploy"]
    host.set_drain("dave")
    text, queued = status(stack), stack.live_status()[1]["jobs"]["b"]
    assert " busy, drained healthy " in text
    assert re.search(r"\nlab-0 drained by dave since \d{4}-\d\d-\d\d \d\d:\d\d UTC\n", text)
    assert (queued["needs_deploy"], queued["reason"]) == (True, "lab-0 is drained")
    assert "drained by dave since" in stack.up().text
    assert stack.nodes["lab-0"]["drain"] == {"by": "dave", "at": host.drain.at}


@only_a_deployment
def test_a_flexible_map_has_the_gpus_the_jobs_with_none_and_what_is_left(stack):
    def sized(gpu, cpu, memory):
        return job(resources={"gpu": gpu, "cpu": cpu, "memory": memory})

    on_own_hosts(stack, {"prep": sized(0, 4, "8GB")}, blocks="flexible")
    assert " busy healthy 0/4 [....] no GPU: prep; free 28cpu 120GB\n" in status(stack)
    stack.config["jobs"]["train"] = sized(2, 8, "20GB")
    drawn = "[AA..] A train; no GPU: prep; free 20cpu 100GB\n"
    assert drawn in stack.preview().text and drawn in stack.up().text and drawn in status(stack)
    assert stack.nodes["lab-0"]["free"] == {"gpus": [2, 3], "cpus": 20, "memory_mib": 102400}

    stack.config["fleets"]["lab"]["blocks"] = "auto"
    assert "MAP" not in stack.up().text and stack.nodes["lab-0"]["free"] is None
    assert re.search(r"\[(AA|BB)[AB.#]{2}\] .*[AB] train", status(stack))


@pytest.mark.parametrize("mode", ["Scheduler"])
def test_a_scheduler_draws_the_maps_that_its_fleets_cannot(stack):
    hosts = [stack.add_own_host() for _ in range(3)]
    hosts[1].outside_processes = (OutsideProcess(1, 4242, 20480),)
    on_own_hosts(stack, {}, hosts=hosts, blocks="flexible")
    stack.config["jobs"] = {"a": job(2, instances=["lab-0"])}
    maps = r"\nNODE MAP\nlab-0 \[AA\.\.\] A a; free .*\nlab-1 \[\.!\.\.\] ! outside processes; .*\n\n"
    for outcome in stack.preview(), stack.up():
        assert re.search(maps, single_spaced(outcome)), outcome.text


@only_a_deployment
def test_flexible_hosts_with_no_gpus_have_no_blocks_to_count(stack):
    hosts = [stack.hosts.add_host(f"192.0.2.{n}", Shape(16, 65536)) for n in range(1, 7)]
    on_own_hosts(stack, {"etl": job(0, instances=["lab-0"])}, hosts=hosts, blocks="flexible")
    assert " busy healthy etl; free 14cpu 56GB\n" in status(stack)
    text = single_spaced(stack.preview())
    assert " busy etl; free 14cpu 56GB\n" in text and re.search(r"\nlab-\[1-5\] \(5\) .* idle\n", text)


@only_a_deployment
def test_slices_and_unlike_gpus_are_told_apart(stack):
    slices = [Gpu("nvidia", "A100", 10240, of_slice(1, n), slice_of=1) for n in range(2)]
    shape = Shape(16, 65536, (Gpu("nvidia", "A100", 40960), Gpu("nvidia", "A100", 81920, 2), *slices))
    assert format_hardware(shape) == "1xA100:40GB 1xA100:80GB 2xA100-MIG:10GB 16cpu 64GB"
    host = stack.hosts.add_host("192.0.2.1", shape)
    on_own_hosts(stack, {"a": job("10GB:1")}, hosts=[host], blocks="auto")
    assert stack.jobs["a"]["placements"][0]["gpu_labels"] == "1.0"
    for text in status(stack), single_spaced(stack.preview()):
        assert re.search(r"\na running lab-0 \d 1\.0 ", text)
