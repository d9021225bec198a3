"""Which logs are read, and what they are not taken for. test_stack.py has the images that do fail."""

import pytest

from gpufleet.clouds import rest


@pytest.mark.parametrize(
    ("fail", "error"),
    [
        ("fail_pull", "toomanyrequests: unauthorized users have reached their pull rate limit"),
        ("fail_pull", "context deadline exceeded"),
        ("fail_pull", "open /var/lib/docker/tmp/GetImageBlob1: permission denied"),
        ("fail_start", 'exec: "nvidia-container-runtime-hook": executable file not found in $PATH'),
        ("fail_start", "nvidia-container-cli: initialization error: driver not found"),
    ],
)
def test_a_hosts_or_a_registrys_trouble_is_not_the_images(rig, user, fail, error):
    rig.on_pod = lambda pod: getattr(rig, fail)(pod.id, error)
    user.launch()
    assert [(m.state, m.misconfigured) for m in user.live()] == [("pending", False)]
    assert len(rig.calls_to("GET /pods/ID/logs")) == 1


def test_a_failure_that_the_pod_has_got_over_is_not_the_images(rig, user):
    user.launch()
    [pod] = rig.machines()
    rig.fail_pull(pod.id, "unauthorized: authentication required")
    rig.hang(pod.id)
    assert not user.live()[0].misconfigured

    rig.keep_exiting(pod.id, "E: Failed to fetch")
    pod.extra["logs"]["container"].append("Server listening on 0.0.0.0 port 22.")
    rig.clock.sleep(60)
    assert not user.live()[0].misconfigured


def test_logs_are_read_for_one_pod_of_an_image_and_not_once_it_has_settled(rig, user):
    rig.boot_seconds = 3600
    user.launch(4)
    for _ in range(5):
        user.live()
    rig.boot_seconds = 0
    rig.clock.sleep(60)
    assert {machine.state for machine in user.live()} == {"running"}
    assert len(rig.calls_to("GET /pods/ID/logs")) == 1


def test_a_log_that_cannot_be_read_fails_no_listing_and_one_that_never_ends_is_read(rig, user, monkeypatch):
    monkeypatch.setattr(rest, "QUIET_SECONDS", 0.2)
    rig.missing_images, rig.endless_logs = {rig.container_image}, True
    rig.inject("deny", "GET /pods/ID/logs")
    user.launch()
    assert [machine.misconfigured for machine in user.live()] == [False]
    for _ in range(10):  # a busy machine may answer too late for so short a wait
        rig.clock.sleep(30)
        if (machine := user.live()[0]).misconfigured:
            break
    assert "can't pull the image" in machine.reason
