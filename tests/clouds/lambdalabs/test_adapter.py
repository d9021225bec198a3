"""What Lambda's adapter does beyond the contract."""

import base64
import gzip
import json
import re
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import pytest

from gpufleet.clouds import lambdalabs
from gpufleet.clouds.errors import CloudError, OfferRefused, OutcomeUnknown, Throttled
from gpufleet.clouds.lambdalabs.capabilities import CAPABILITIES
from tests.rigs.cloud import Reply
from tests.rigs.cloud_user import OWNER, public_key


def test_the_worked_example_stays_under_400_lines():
    files = list(Path(lambdalabs.__file__).parent.glob("*.py"))
    assert 0 < sum(len(file.read_text().splitlines()) for file in files) < 400


def test_requests_keep_to_one_a_second(rig, cloud):
    for _ in range(12):
        cloud.machines(rig.region, OWNER)
    assert [call.refused for call in rig.calls] == [None] * 12


def test_a_launch_too_soon_after_another_is_throttled_and_buys_nothing(rig, cloud, user):
    user.launch()
    with pytest.raises(Throttled):
        cloud.launch(user.request(slots=(1,)))
    assert len(rig.machines()) == 1


def test_the_stock_is_read_once_for_all_regions_and_again_when_it_is_old(rig, cloud):
    def stock():
        return [cloud.availability(each, [rig.offer(region=each)])[0].in_stock for each in rig.regions]

    assert (stock(), len(rig.calls)) == ([True, True], 1)
    rig.set_capacity(rig.regions[1], rig.gpu_type.name, 0)
    rig.clock.sleep(60)
    assert stock() == [True, False]


def test_a_type_that_only_the_catalog_still_has_is_sold_nowhere(rig, cloud):
    rig.retired_types.add(rig.gpu_type.name)
    assert cloud.availability(rig.region, [rig.offer()])[0].zones == ()


def test_a_listing_follows_its_pages_and_leaves_out_the_users_own_instances(rig, user):
    user.launch(5)
    rig.machines()[2].tags = {"team": "ml"}
    rig.page_size = 2
    assert [machine.slot for machine in user.live(None)] == [0, 1, 3, 4]


def test_a_preempted_machine_is_listed_until_it_is_terminated(rig, cloud, user):
    [machine] = user.boot()
    rig.preempt(machine.ref.id)
    assert [(each.state, each.preempted) for each in user.live()] == [("stopped", True)]
    cloud.terminate([machine.ref])
    assert rig.machines() == []


def test_a_machine_that_was_powered_off_from_inside_is_billed_and_impaired(rig, cloud, user):
    [machine] = user.boot()
    rig.power_off_from_guest(machine.ref.id)
    assert user.live()[0].is_billed and cloud.impaired([machine.ref]) == [machine.ref]


def test_machines_end_in_one_call_unless_one_is_gone(rig, cloud, user):
    cloud.terminate([machine.ref for machine in user.boot(3)])
    assert (len(rig.calls_to("terminate")), rig.machines()) == (1, [])


@pytest.mark.parametrize(
    ("reply", "error"),
    [
        (
            Reply.json({"error": {"code": "provider/internal-unavailable", "message": "No."}}, 400),
            OutcomeUnknown,
        ),
        (Reply.json({"error": {"code": "global/not-found", "message": "No."}}, 404), CloudError),
        (Reply(502, b"<html>Bad gateway</html>"), OutcomeUnknown),
        (Reply(200, b"<html>Log in to the network</html>"), OutcomeUnknown),
    ],
)
def test_no_other_answer_than_that_it_does_not_exist_passes_for_gone(
    rig, cloud, user, monkeypatch, reply, error
):
    [machine] = user.boot()
    monkeypatch.setattr(rig, "serve", lambda request: reply)
    with pytest.raises(CloudError) as raised:
        cloud.terminate([machine.ref])
    assert type(raised.value) is error


def test_a_region_has_one_key_for_all_of_a_stacks_machines_and_the_users_keys_stay(rig, cloud, user):
    mine = [rig.add_key(name, public_key()) for name in ("laptop", f"gpufleet-{OWNER}")]
    user.launch(2)
    user.launch(fleet="other")
    assert len(cloud.aux_resources(rig.region, None)) == len(rig.calls_to("create_helper")) == 1
    user.sweep()
    assert rig.everything() == mine


def test_launches_at_once_add_their_key_once(rig, user):
    def launch(fleet):
        with suppress(Throttled):
            rig.connect().launch(user.request(fleet=fleet))

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(launch, "abc"))
    assert len(rig.calls_to("create_helper")) == 1


def test_a_key_that_lambda_has_stored_twice_does_not_stop_launches(rig, user):
    user.launch()
    rig.add_key(**rig.helpers()[0].extra)
    user.launch(slots=(1,))
    assert (len(rig.machines()), len(rig.helpers())) == (2, 1)


def test_an_image_is_a_family_or_an_id(rig, user):
    image_id = rig.images[0]["id"]
    for slot, image in enumerate(("", "gpu-base-24-04", image_id)):
        user.launch(slots=(slot,), image=image)
    asked = [machine.extra["request"].get("image") for machine in rig.machines()]
    assert asked == [None, {"family": "gpu-base-24-04"}, {"id": image_id}]


def test_an_image_that_an_offer_cannot_have_rules_out_only_that_offer(rig, user):
    for offer, image in ((rig.offer(rig.arm_type), "gpu-base-24-04"), (rig.offer(), rig.images[1]["id"])):
        with pytest.raises(OfferRefused, match=image):
            user.launch(offer=offer, image=image)
    assert rig.changes() == []


def test_an_unknown_image_stops_the_launch_and_fails_its_check(rig, cloud, user):
    with pytest.raises(CloudError, match=r"'ubuntu'.*gpu-base-24-04, lambda-stack-24-04") as raised:
        user.launch(image="ubuntu")
    assert not isinstance(raised.value, OfferRefused) and rig.changes() == []
    requests = [user.request(image=image) for image in ("ubuntu", "gpu-base-24-04", "ubuntu", "")]
    assert [check.outcome for check in cloud.check_region(rig.region, requests, [])] == ["failed", "passed"]


def test_a_startup_script_reaches_cloud_init_as_it_was_written(rig, user):
    script = '#!/bin/sh\necho "it\'s: $HOME" # é'
    user.launch(startup_script=script)
    header, settings = rig.machines()[0].extra["request"]["user_data"].split("\n", 1)
    [file] = json.loads(settings)["write_files"]
    assert (header, gzip.decompress(base64.b64decode(file["content"])).decode()) == (
        "#cloud-config",
        f"{script}\n",
    )


def test_a_machine_has_the_backends_tags_and_the_requests_and_a_long_name_is_cut(rig, user):
    user.cloud = rig.connect(tags={"team": "all", "cost": "7"})
    user.launch(fleet="f" * 63, tags={"team": "ml"})
    assert rig.machines()[0].tags.items() >= {"team": "ml", "cost": "7"}.items()
    assert user.live()[0].fleet == "f" * 63


@pytest.mark.parametrize("name", ["ab", "a", "Team", "a_b", "a:b-1", "1a", "lambda-ai-x", "a" * 55, "a" * 56])
def test_the_tag_rule_takes_the_names_that_lambda_takes(rig, user, name):
    with suppress(CloudError):
        user.launch(tags={name: "v" * CAPABILITIES.tags.value_length})
    assert bool(rig.machines()) == bool(re.fullmatch(CAPABILITIES.tags.name, name))


def test_retagging_passes_over_a_machine_that_is_gone(rig, cloud, user):
    gone, kept = user.boot(2)
    rig.vanish(gone.ref.id)
    cloud.retag([gone.ref, kept.ref], {"team": "ml"}, [])
    assert rig.machines()[0].tags["team"] == "ml"
