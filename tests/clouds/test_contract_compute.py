"""What every adapter promises about machines, groups and auxiliary resources."""

import contextlib
import itertools
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from gpufleet.clouds.backend_edits import apply_backend_edits
from gpufleet.clouds.errors import (
    AccessDenied,
    CloudError,
    InUse,
    NoCapacity,
    NoQuota,
    OutcomeUnknown,
    Throttled,
    TokenSpent,
)
from gpufleet.clouds.registry import connect
from gpufleet.clouds.retry import with_retries
from gpufleet.clouds.teardown import sweep
from gpufleet.model.capacity import AccountRegions
from gpufleet.model.cloud import OWNER_TAG
from gpufleet.model.desired import Timeouts
from tests.rigs.cloud_user import OWNER, STACK, STRANGER, CloudUser, public_key


def refs(machines):
    return [machine.ref for machine in machines]


def test_a_launch_gives_one_machine_for_each_slot(rig, user):
    tags = {"team": "ml"} if user.capabilities.tags else {}
    request = user.request(slots=(1, 2, 7), offer=rig.offer(disk_gb=250), tags=tags)
    launched = user.send(request)
    assert {(m.slot, m.ref) for m in launched} == {(m.slot, m.ref) for m in user.live()}
    assert sorted(machine.name for machine in launched) == ["train-1", "train-2", "train-7"]
    for machine in [*launched, *user.live()]:
        assert (machine.owner, machine.token, machine.offer_key) == (OWNER, request.token, request.offer.key)
        assert (machine.ref.backend, machine.ref.region, machine.ref.zone) == (
            rig.backend,
            rig.region,
            request.zone,
        )
        assert (machine.instance_type, machine.spot) == (request.offer.instance_type, False)
        assert machine.reservation is None
    disk_gb = rig.gpu_type.disk_gb or 250
    for made in rig.machines():
        assert (made.public_key.split()[:2], made.disk_gb) == (public_key().split()[:2], disk_gb)
        assert made.tags.items() >= tags.items()
    assert {made.id for made in rig.machines()} == {machine.ref.id for machine in launched}


def test_a_running_machine_can_be_reached(rig, user):
    rig.on_launch = lambda machine_id, key: "127.0.0.9"
    [machine] = user.boot()
    assert (machine.state, machine.public_ip, machine.stack) == ("running", "127.0.0.9", STACK)
    [made] = rig.machines()
    assert machine.private_ip or not user.capabilities.networks
    assert machine.user and made.user in ("", machine.user) and machine.ssh_port == made.ssh_port
    assert machine.disk_gb == (rig.gpu_type.disk_gb or 100)
    assert abs(machine.launched_at - time.time()) < 3600


@pytest.mark.needs("networks")
def test_private_machines_get_no_public_address(rig, user):
    user.cloud = rig.connect(public_ips=False, user="ops")
    [machine] = user.boot()
    assert (machine.public_ip, machine.user) == (None, "ops") and machine.private_ip


def test_a_launch_does_not_wait_for_the_boot(rig, user):
    rig.boot_seconds = 3600
    assert [machine.state for machine in user.launch() + user.live()] == ["pending"] * 2


def test_machines_are_listed_by_owner_and_region(rig, cloud, user):
    ours, theirs = user.launch(), user.launch(owner=STRANGER)
    far = rig.regions[1]
    away = user.launch(slots=(1,), offer=rig.offer(region=far), zone=rig.zones_by_region[far][0])
    rig.let_listings_catch_up()
    assert refs(cloud.machines(rig.region, OWNER)) == refs(ours)
    assert set(refs(cloud.machines(rig.region, None))) == set(refs(ours + theirs))
    assert refs(cloud.machines(far, OWNER)) == refs(away)


@pytest.mark.parametrize("hidden_polls", [0, 5])
@pytest.mark.needs("tokens")
def test_the_same_token_gives_the_same_machines_in_another_process(rig, user, hidden_polls):
    rig.hidden_polls = hidden_polls
    request = user.request(2)
    first, again = user.cloud.launch(request), rig.connect().launch(request)
    assert set(refs(first)) == set(refs(again)) and len(rig.machines()) == 2


@pytest.mark.needs("tokens")
def test_a_lost_reply_buys_nothing_twice(rig, cloud, user):
    request = user.request(2)
    rig.inject("lose", "launch")
    with contextlib.suppress(OutcomeUnknown):  # an adapter may find out for itself
        cloud.launch(request)
    assert sorted(machine.slot for machine in cloud.launch(request)) == [0, 1]
    assert len(rig.machines()) == 2


@pytest.mark.needs("tokens")
def test_a_token_whose_machines_ended_never_returns_them(rig, cloud, user):
    request = user.request()
    machines = cloud.launch(request)
    rig.let_listings_catch_up()
    cloud.terminate(refs(machines))
    assert rig.machines() == []
    try:
        again = cloud.launch(request)
    except TokenSpent:
        again = []
    assert [made.id for made in rig.machines()] == [machine.ref.id for machine in again]


@pytest.mark.needs("tokens")
def test_a_short_zone_gives_what_it_has(rig, user):
    rig.set_capacity(rig.zones[0], rig.gpu_type.name, 2)
    launched = user.launch(slots=(3, 4, 5))
    assert len(launched) == len(rig.machines()) == 2
    assert {machine.slot for machine in launched} == {machine.slot for machine in user.live()} < {3, 4, 5}


@pytest.mark.needs(tokens=False)
@pytest.mark.parametrize("hidden_polls", [0, 3])
def test_a_launch_whose_reply_is_lost_is_sent_once_and_found_by_its_token(rig, cloud, user, hidden_polls):
    rig.hidden_polls, request = hidden_polls, user.request()
    rig.inject("lose", "launch")
    with pytest.raises(OutcomeUnknown):
        cloud.launch(request)
    assert len(rig.calls_to("launch")) == 1
    assert [(machine.token, machine.slot) for machine in user.live()] == [(request.token, 0)]


@pytest.mark.needs("AuxResources", tokens=False)
@pytest.mark.parametrize("fault", ["fail", "lose"])
def test_a_fault_before_the_create_is_no_unknown_outcome_and_repeating_makes_nothing_twice(rig, user, fault):
    user.launch()
    made, changes = len(rig.everything()), [call.op for call in rig.changes()]
    for nth in range(1, changes.index("launch") + 1):
        user.sweep()
        injected, request = rig.inject(fault, nth_change=nth), user.request()
        with contextlib.suppress(Throttled):  # an adapter may ride it out
            user.send(request)
        if not rig.machines():
            user.send(request)
        assert (injected.hits, len(rig.everything())) == (1, made), f"change {nth}"
    user.sweep()
    assert rig.everything() == []


@pytest.mark.needs(tokens=False)
def test_a_machine_that_fails_late_is_never_running_and_leaves_nothing(rig, cloud, user):
    rig.fail_late()
    user.launch()
    rig.let_listings_catch_up()
    assert not [m for m in cloud.machines(rig.region, OWNER) if m.state in ("pending", "running")]
    sweep(with_retries(cloud, rig.clock), rig.region, OWNER, Timeouts())
    assert rig.everything() == []


@pytest.mark.parametrize(
    "cause", ["sold out", "not sold", pytest.param("quota", marks=pytest.mark.needs(containers=False))]
)
def test_a_refused_launch_leaves_nothing(rig, user, cause):
    name = rig.gpu_type.name
    {
        "sold out": lambda: rig.set_capacity(rig.zones[0], name, 0),
        "not sold": lambda: rig.stop_selling(rig.zones[0], name),
        "quota": lambda: rig.set_quota(rig.region, name, 0),
    }[cause]()
    with pytest.raises(NoCapacity) as refusal:
        user.launch(2)
    assert isinstance(refusal.value, NoQuota) == (cause == "quota")
    assert rig.machines() == rig.disks() == []
    user.sweep()
    assert rig.everything() == []


@pytest.mark.parametrize(
    ("fault", "error"),
    [("throttle", Throttled), ("deny", AccessDenied), ("fail", OutcomeUnknown), ("invalid", CloudError)],
)
def test_errors_say_what_to_do_next_and_are_not_retried(rig, user, fault, error):
    rig.inject(fault, "launch", times=None)
    with pytest.raises(CloudError) as raised:
        user.launch()
    assert type(raised.value) is error and len(rig.calls_to("launch")) == 1


@pytest.mark.parametrize("fault", ["deny", "unauthenticated"])
def test_a_refused_login_names_the_cloud(rig, cloud, fault):
    rig.inject(fault, "machines", times=None)
    with pytest.raises(AccessDenied, match=f"(?i){rig.backend}"):
        cloud.machines(rig.region, OWNER)


@pytest.mark.needs("clusters")
def test_a_cluster_is_all_or_none(rig, user):
    rig.set_capacity(rig.zones[0], rig.cluster_type.name, 2)
    with pytest.raises(NoCapacity):
        user.launch(3, **user.cluster())
    assert rig.machines() == []
    cluster = user.cluster(zone=rig.zones[1])
    machines = user.boot(3, **cluster)
    assert [(machine.group, bool(machine.public_ip)) for machine in machines] == [
        (cluster["group"], True)
    ] * 3
    assert {made.group for made in rig.machines()} == {cluster["group"].id}
    user.sweep()
    assert rig.everything() == []


@pytest.mark.needs("Boots", "clusters")
def test_finishing_a_boot_again_changes_nothing(rig, cloud, user):
    user.boot(**user.cluster())
    made, changes = rig.everything(), rig.changes()
    assert cloud.finish_boot(user.live())[0].public_ip == rig.machines()[0].address
    assert (rig.everything(), rig.changes()) == (made, changes)


@pytest.mark.needs("clusters")
def test_a_group_is_made_once_and_goes_only_when_empty(rig, cloud, user):
    cluster = user.cluster()
    assert user.cluster() == cluster and len(rig.groups()) == 1
    [group] = cloud.groups(rig.region, OWNER)
    assert (group.ref, group.owner, group.fleet) == (cluster["group"], OWNER, "train")
    assert (cloud.groups(rig.region, None), cloud.groups(rig.region, STRANGER)) == ([group], [])
    machines = user.launch(**cluster)
    with pytest.raises(InUse):
        cloud.delete_group(group.ref)
    rig.let_listings_catch_up()
    cloud.terminate(refs(machines))
    cloud.delete_group(group.ref)
    cloud.delete_group(group.ref)
    assert rig.groups() == cloud.groups(rig.region, OWNER) == []


@pytest.mark.needs("spot")
def test_a_preempted_machine_says_so_or_is_gone(rig, cloud, user):
    [machine] = user.boot(offer=rig.offer(spot=True))
    assert machine.spot and rig.machines()[0].spot and not machine.preempted
    rig.preempt(machine.ref.id)
    assert all(left.preempted and left.state != "running" for left in cloud.machines(rig.region, OWNER))
    cloud.terminate([machine.ref])


@pytest.mark.needs("Power", "Health")
def test_stopped_and_impaired_machines_are_told_apart(rig, cloud, user):
    well, stopped, broken = machines = user.boot(3)
    rig.stop(stopped.ref.id)
    rig.impair(broken.ref.id)
    assert [(m.state, m.preempted) for m in user.live()[:2]] == [("running", False), ("stopped", False)]
    rig.vanish(well.ref.id)
    assert cloud.impaired(refs(machines)) == [broken.ref]


@pytest.mark.needs("Health")
def test_only_a_broken_machine_is_impaired(rig, cloud, user):
    gone, _, broken = machines = user.boot(3)
    rig.impair(broken.ref.id)
    rig.vanish(gone.ref.id)
    assert cloud.impaired(refs(machines)) == [broken.ref]


@pytest.mark.needs("Retagging")
def test_retagging_leaves_other_tags_alone(rig, cloud, user):
    before = user.boot(tags={"keep": "1", "edit": "1", "drop": "1"})
    cloud.retag(refs(before), {"edit": "2", "add": "2"}, ["drop", "absent"])
    cloud.retag(refs(before), {}, [])
    tags = rig.machines()[0].tags
    assert [tags.get(key) for key in ("keep", "edit", "add", "drop")] == ["1", "2", "2", None]
    assert user.live() == before


def tagged_things(rig):
    """Returns all that the cloud holds and that can carry tags, with the parts of machines."""
    if rig.backend == "gcp":
        return [*rig.machines(), *rig.boot_disks()]
    parts = [
        part
        for m in rig.machines()
        if rig.backend == "aws"
        for part in (m.extra["root"], *m.extra["interfaces"])
    ]
    return [*rig.everything(), *parts]


@pytest.mark.needs("Retagging", "clusters")
def test_edited_tags_reach_all_that_got_them_at_creation_and_nothing_else(rig, shared_login):
    def tags_of(owner):
        things = [thing for thing in tagged_things(rig) if thing.tags.get(OWNER_TAG) == owner]
        keys = ("edit", "drop", "add", "fleet")
        return {(thing.id, type(thing)): tuple(thing.tags.get(key) for key in keys) for thing in things}

    old, new = rig.account(tags={"edit": "1", "drop": "1"}), rig.account(tags={"edit": "2", "add": "2"})
    user = CloudUser(rig, connect(old))
    machines = user.boot(2, tags={"fleet": "1"}, **user.cluster())
    user.boot(owner=STRANGER)
    before, theirs = tags_of(OWNER), tags_of(STRANGER)
    assert len(before) == {"aws": 2 * 35 + 2, "gcp": 4, "azure": 2 * 4 + 4}[rig.backend]
    assert {tags[:3] for tags in before.values()} == {("1", "1", None)}

    connect(new).retag(refs(machines), {"fleet": "2", **new.tags}, ["drop"])
    apply_backend_edits(connect, OWNER, *([AccountRegions(account, (rig.region,))] for account in (old, new)))
    assert tags_of(OWNER) == {key: ("2", None, "2", tags[3] and "2") for key, tags in before.items()}
    assert tags_of(STRANGER) == theirs


def test_no_call_is_made_where_a_backends_tags_are_as_they_were(rig):
    used = AccountRegions(rig.account(tags={"a": "1"}), (rig.region,))
    apply_backend_edits(connect, OWNER, [used], [used])
    apply_backend_edits(connect, OWNER, [], [used])
    assert rig.calls == []


def test_terminating_ends_only_those_named_even_if_some_are_gone(rig, cloud, user):
    gone, ended, kept = user.boot(3)
    rig.vanish(gone.ref.id)
    for _ in range(2):
        cloud.terminate([gone.ref, ended.ref])
        assert [made.id for made in rig.machines()] == [kept.ref.id]
    cloud.terminate([])
    assert len(rig.machines()) == 1


def test_a_machine_that_is_not_listed_yet_is_not_taken_for_gone(rig, cloud, user):
    rig.hidden_polls = 3
    launched = refs(user.launch())
    for _ in range(10):
        with contextlib.suppress(OutcomeUnknown):
            cloud.terminate(launched)
            break
    assert rig.machines() == []


@pytest.mark.parametrize("fault", ["fail", "deny", "throttle"])
def test_a_refused_terminate_is_not_success(rig, cloud, user, fault):
    machines = user.boot()
    rig.inject(fault, "terminate", times=None)
    with pytest.raises(CloudError):
        cloud.terminate(refs(machines))
    assert len(rig.machines()) == 1


@pytest.mark.needs("AuxResources")
def test_auxiliary_resources_stay_while_a_machine_has_them_and_belong_to_one_owner(rig, cloud, user):
    user.boot(owner=STRANGER)
    theirs = rig.everything()
    user.boot(**(user.cluster() if user.capabilities.clusters else {}))
    ours = cloud.aux_resources(rig.region, OWNER)
    assert all(each.owner == OWNER for each in ours) and set(ours) <= set(
        cloud.aux_resources(rig.region, None)
    )
    for aux_resource in [each for each in ours if each.in_use]:
        with pytest.raises(InUse):
            cloud.delete_aux_resource(aux_resource)
    user.sweep()
    for aux_resource in ours:
        cloud.delete_aux_resource(aux_resource)
    assert rig.everything() == theirs


@pytest.mark.needs("AuxResources", networks=False)
def test_an_accounts_objects_belong_to_one_region_and_are_in_use_until_its_last_machine_ends(
    rig, cloud, user
):
    near, far = rig.regions
    user.launch(slots=(2,), offer=rig.offer(region=far))
    away = rig.everything()
    first, last = user.boot(2)
    assert not set(cloud.aux_resources(near, OWNER)) & set(cloud.aux_resources(far, OWNER))
    assert all(each.in_use for region in (near, far) for each in cloud.aux_resources(region, OWNER))
    cloud.terminate([first.ref, last.ref])
    assert not any(each.in_use for each in cloud.aux_resources(near, OWNER))
    user.sweep(regions=[near])
    assert rig.everything() == away


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["fail", "lose"])
@pytest.mark.needs("tokens", "clusters", "Attaching")
def test_whichever_change_goes_wrong_repeating_converges_and_a_sweep_leaves_nothing(rig, user, fault):
    def build(nth):
        user.launch(token=f"{nth:032x}", **user.cluster())
        [machine] = user.cloud.finish_boot(user.live())
        user.cloud.attach(user.disk(f"data{nth}").ref, machine.ref, read_only=False)

    def twice(step, *arguments):
        try:
            step(*arguments)
        except OutcomeUnknown:
            step(*arguments)

    build(0)
    made = len(rig.everything())
    user.sweep()
    for nth in itertools.count(1):
        injected = rig.inject(fault, nth_change=nth)
        twice(build, nth)
        assert len(rig.everything()) == made, f"change {nth}"
        twice(user.sweep, OWNER, [rig.region])
        assert rig.everything() == [], f"change {nth}"
        if not injected.hits:
            break
    assert nth > 6


@pytest.mark.needs(launch_seconds=0)  # any other cloud's launches take turns
def test_threads_can_share_an_adapter(rig, user):
    with ThreadPoolExecutor(4) as pool:
        launched = list(pool.map(lambda slot: user.launch(slots=(slot,)), range(4)))
    assert refs(user.live()) == [batch[0].ref for batch in launched]
