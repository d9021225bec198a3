"""Launches on a cloud that has no tokens, through Lambda's adapter and its emulator."""

import pytest

from gpufleet.clouds.errors import AccessDenied, NoCapacity
from gpufleet.clouds.launch.order import launch
from gpufleet.clouds.retry import with_retries
from gpufleet.model.desired import Timeouts
from gpufleet.model.orders import Batch, Order
from tests.rigs.cloud_user import OWNER, CloudUser, public_key

pytestmark = pytest.mark.slow


@pytest.fixture
def backend():
    return "lambda"


@pytest.fixture
def lines():
    return []


@pytest.fixture
def buy(rig, lines):
    def buy(count=1, regions=rig.regions, types=(rig.gpu_type,)):
        offers = tuple(rig.offer(kind, region, zones=("",)) for kind in types for region in regions)
        bought = launch(
            Order("train", (Batch(tuple(range(count)), offers),), count, shim=False),
            owner=OWNER,
            public_key=public_key(),
            accounts={rig.backend: rig.account()},
            clouds={rig.backend: with_retries(rig.connect(), rig.clock)},
            timeouts=Timeouts(),
            max_offers=25,
            probe=None,
            clock=rig.clock,
            log=lines.append,
        )
        assert sorted(machine.id for machine in rig.machines()) == sorted(b.machine.ref.id for b in bought)
        assert [item.machine.slot for item in bought] == list(range(count))
        return bought

    return buy


def left_by_a_killed_run(rig, region):
    """Returns a machine for the first slot that no launch holds."""
    (machine,) = CloudUser(rig, rig.connect()).launch(offer=rig.offer(region=region))
    rig.clock.sleep(60)
    return machine


def test_launches_keep_the_clouds_pace_and_show_their_progress(rig, buy, lines):
    buy(3)
    assert [call.refused for call in rig.calls_to("launch")] == [None] * 3
    assert [line for line in lines if "12 s" in line] == [
        "train: lambda takes one launch in 12 s; 1 of 3 bought, about 24 s to go",
        "train: lambda takes one launch in 12 s; 2 of 3 bought, about 12 s to go",
    ]


def test_the_rest_of_a_batch_that_sells_out_goes_elsewhere(rig, buy, lines):
    rig.set_capacity(rig.region, rig.gpu_type.name, 1)
    assert [item.offer.region for item in buy(3)] == [rig.region, rig.regions[1], rig.regions[1]]
    assert len(rig.calls_to("launch")) == 4
    assert any("got only 1 of 3 machines: " in line for line in lines)


def test_a_lost_reply_is_looked_for_and_never_sent_again(rig, buy):
    rig.hidden_polls = 3
    rig.inject("lose", "launch")
    buy(2)
    assert len(rig.calls_to("launch")) == 2


def test_a_call_that_made_nothing_is_repeated_once_after_looking(rig, buy):
    rig.inject("fail", "launch", times=3)
    with pytest.raises(NoCapacity, match="no answer, and no machine appeared"):
        buy()
    ops = [call.op for call in rig.calls if call.op in ("launch", "machines")]
    first, second, _ = (turn for turn, op in enumerate(ops) if op == "launch")
    assert first > 0 and second - first > 5
    assert not rig.machines()


def test_a_machine_that_shows_only_after_its_slot_was_filled_is_terminated(rig, buy, monkeypatch):
    rig.inject("lose", "launch")
    visible = rig.visible
    monkeypatch.setattr(rig, "visible", lambda machine: len(rig.machine_by_id) > 1 and visible(machine))
    buy()
    assert [call.refused for call in rig.calls_to("launch")] == [None, None]


def test_a_killed_runs_machine_is_taken_if_it_shows_before_the_call(rig, buy, monkeypatch):
    left, visible = left_by_a_killed_run(rig, rig.region), rig.visible
    monkeypatch.setattr(
        rig, "visible", lambda machine: len(rig.calls_to("machines")) > 1 and visible(machine)
    )
    assert buy(regions=[rig.region])[0].machine.ref == left.ref
    assert len(rig.calls_to("launch")) == 1


def test_a_killed_runs_machine_in_another_region_is_terminated_if_it_shows_later(rig, buy, monkeypatch):
    left, visible = left_by_a_killed_run(rig, rig.regions[1]), rig.visible
    monkeypatch.setattr(rig, "visible", lambda machine: len(rig.machine_by_id) > 1 and visible(machine))
    assert buy()[0].machine.ref != left.ref


def test_a_long_batch_is_not_given_up_on_its_first_listing(rig, buy):
    rig.raise_quotas()
    buy(12)
    assert len(rig.calls_to("launch")) == 12


def test_a_cloud_that_answers_no_launch_is_asked_only_a_few_times(rig, buy, lines):
    rig.inject("fail", "launch", times=None)
    with pytest.raises(NoCapacity, match="lambda is passed over"):
        buy(types=rig.types.values())
    assert len(rig.calls_to("launch")) == 3
    assert any("its machine may yet appear" in line for line in lines)


def test_a_cloud_that_fails_before_the_purchase_counts_as_sold_out(rig, buy):
    rig.inject("fail", "helpers", times=None)
    with pytest.raises(NoCapacity, match="GET /ssh-keys") as raised:
        buy()
    assert str(raised.value).count("GET /ssh-keys") == 1


def test_good_nodes_outlast_a_failed_search_for_duplicates(rig, buy, lines):
    rig.hidden_polls = 0
    rig.inject("fail", "machines", skip=3, times=None)
    buy(regions=[rig.region])
    assert "could not look for duplicate machines" in lines[-1]


def test_a_denial_half_way_gives_back_what_was_bought_though_it_is_not_listed_yet(rig, buy):
    rig.hidden_polls = 3
    rig.inject("deny", "launch", skip=2)
    with pytest.raises(AccessDenied, match="were terminated"):
        buy(3)
    assert [call.refused for call in rig.calls_to("launch")] == [None, None, "denied"]
    assert not rig.machines()
