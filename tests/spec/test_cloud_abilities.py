"""Asking for what a cloud can't do, and a cloud's other names."""

import pytest

from gpufleet.convert import desired_state_of
from gpufleet.model.backends import CLOUDS, capabilities
from gpufleet.spec import UNKNOWN, SpecError, check_file, parse_stack
from tests.spec.stacks import BASE

KEY = "rpa_0123456789ABCDEFGHIJ0123456789"
SSH_FLEET = {"ssh_config": {"hosts": ["me@a.invalid"]}}


def read(clouds, **config):
    backends = dict.fromkeys(clouds.split()) if isinstance(clouds, str) else clouds
    return parse_stack({"backends": backends, **config}, BASE)


def error(clouds, **config):
    with pytest.raises(SpecError) as caught:
        read(clouds, **config)
    (only,) = caught.value.errors
    return only


def fleet(**keys):
    return {"fleets": {"f": {"nodes": 1, **keys}}}


def job(**keys):
    return {"jobs": {"j": {"image": "torch", "commands": ["run"], **keys}}}


def volume(backend, **keys):
    return {"volumes": {"v": {"backend": backend, "region": "R-1", "size": 100, **keys}}}


def tags(count, prefix="tag"):
    return {f"{prefix}{number}": "x" for number in range(count)}


@pytest.mark.parametrize(
    ("cloud", "name", "value", "shown"),
    [
        ("lambda", "network", "managed", '"managed"'),
        ("lambda", "network", ["subnet-1"], "a map"),
        ("verda", "public_ips", "no", "false"),
        ("verda", "ssh_cidrs", ["203.0.113.0/24"], '"203.0.113.0/24"'),
        ("lambda", "kms_key", "alias/disks", '"alias/disks"'),
        ("runpod", "tags", {"team": "vision"}, '"team"'),
        ("runpod", "image", "torch", '"torch"'),
        ("runpod", "user", "ubuntu", '"ubuntu"'),
    ],
)
def test_a_backends_key_that_its_cloud_lacks(cloud, name, value, shown):
    said = error({cloud: {name: value}})
    assert said.startswith(f"backends.{cloud}.{name}: {shown} can't be used, since {cloud} has no ")
    assert ", or use aws, gcp" in said


@pytest.mark.parametrize("cloud", CLOUDS)
def test_what_asks_for_nothing_is_taken_by_any_cloud(cloud):
    network = "default" if capabilities(cloud).default_network else None
    keys = {"public_ips": True, "tags": {}, "network": network}
    spec = read({cloud: keys}, **fleet(placement="any", spot_policy="auto", shim=True), **job(nodes=1))
    assert spec.warnings == []


@pytest.mark.parametrize(
    ("clouds", "name", "value", "words"),
    [
        (
            "lambda verda",
            "placement",
            "cluster",
            '"cluster" can\'t be used, since lambda and verda have no clusters',
        ),
        ("verda", "reservation", "r-1", "no reservations. Remove it, or use aws, gcp or azure."),
        ("lambda runpod", "spot_policy", "spot", "Write on-demand or auto, or use aws, gcp, azure or verda."),
        ("lambda", "availability_zones", ["a"], '"a" can\'t be used, since lambda has no zones'),
        ("runpod", "shim", False, "false can't be used, since runpod has no bare machines"),
        ("runpod", "image", "torch", "Give each job its image"),
        ("runpod", "tags", {"team": "x"}, "runpod has no tags"),
    ],
)
def test_a_fleets_key_is_an_error_only_if_none_of_its_clouds_takes_it(clouds, name, value, words):
    said = error(clouds, **fleet(**{name: value}))
    assert said.startswith(f"fleets.f.{name}: ") and words in said
    assert read(f"aws {clouds}", **fleet(**{name: value})).warnings == []
    assert error(f"aws {clouds}", **fleet(**{name: value}, backends=clouds.split())) == said


def test_a_fleet_cannot_name_a_machine_image_for_a_container_cloud():
    said = error("aws runpod", **fleet(image={"aws": "ami-1", "runpod": "torch"}))
    assert said.startswith('fleets.f.image.runpod: "torch" can\'t be used')


@pytest.mark.parametrize(
    "ask", [{"nodes": 2}, {"spot_policy": "spot"}, {"reservation": "r-1"}, {"availability_zones": "a"}]
)
def test_a_jobs_key_is_an_error_only_if_it_could_run_nowhere_else(ask):
    said = error("lambda", **fleet(), **job(**ask))
    assert said.startswith(f"jobs.j.{next(iter(ask))}: ") and "since lambda has no" in said
    assert error("aws lambda", **fleet(), **job(**ask, backends="lambda")) == said
    fleets = {"f": {"nodes": 1}, "lab": SSH_FLEET}
    assert error("lambda", fleets=fleets, **job(**ask, fleets="f")) == said
    read("aws lambda", **fleet(), **job(**ask))
    read("lambda", fleets=fleets, **job(**ask))
    read("lambda", fleets=fleets, **job(**ask, backends=["lambda", "remote"]))
    read("lambda", fleets=UNKNOWN, **job(**ask))
    parse_stack({"backends": {"lambda": {}}, **fleet(), **job(**ask)}, BASE, other_fleets=["inventory"])


def test_a_dstack_file_is_checked_against_the_clouds_that_it_names(tmp_path):
    (tmp_path / "f.yml").write_text("type: fleet\nnodes: 2\nplacement: cluster\nbackends: [runpod]")
    (said,), _ = check_file(tmp_path / "f.yml")
    assert said.startswith('placement: "cluster" can\'t be used, since runpod has no clusters.')


@pytest.mark.parametrize(
    ("cloud", "keys", "start"),
    [
        ("lambda", {"iops": 3000}, 'backend: "lambda" can\'t be used, since lambda has no volumes. Mount'),
        ("runpod", {"size": "9GB"}, 'size: "9GB" is not a size of volume on runpod. Write 10GB to 4096GB.'),
        ("runpod", {"size": 4097}, "size: 4097 is not a size"),
        ("runpod", {"type": "gp3"}, 'type: "gp3" is not a type of volume on runpod. Use one of: STANDARD'),
        ("runpod", {"tags": {"team": "x"}}, 'tags: "team" can\'t be used'),
        ("verda", {"availability_zone": "a"}, 'availability_zone: "a" can\'t be used'),
        ("verda", {"size": "49GB"}, 'size: "49GB" is not a size of volume on verda. Write 50GB or more.'),
        ("verda", {"iops": 3000}, "iops: 3000 can't be used"),
        ("verda", {"multi_attach": True}, "multi_attach: true can't be used"),
        ("verda", {"encrypted": True}, "encrypted: true can't be used"),
        ("verda", {"force_detach": True}, "force_detach: true can't be used"),
    ],
)
def test_a_volume_that_its_cloud_cannot_make(cloud, keys, start):
    assert error(cloud, **volume(cloud, **keys)).startswith(f"volumes.v.{start}")
    read("aws", **volume("aws", **keys))


@pytest.mark.parametrize(
    "keys",
    [
        {"size": 10},
        {"size": "4TB"},
        {"size": UNKNOWN},
        {"type": UNKNOWN},
        {"volume_id": "v-1", "size": 1, "iops": 1},
    ],
)
def test_a_volume_within_its_clouds_limits(keys):
    assert "v" in read("runpod", **volume("runpod", **keys)).volumes


@pytest.mark.parametrize(("cloud", "name"), [("verda", "NVMe"), ("runpod", "high_performance")])
def test_a_type_of_volume_is_taken_in_any_letter_case(cloud, name):
    assert read(cloud, **volume(cloud, type=name)).volumes["v"].type == name


def test_a_backends_tags_count_with_a_fleets_and_a_volumes():
    read({"verda": {"tags": tags(4)}}, **fleet(tags=tags(6)))  # four have the same names
    said = error({"verda": {"tags": tags(4)}}, **fleet(tags=tags(3, "own")))
    assert said == (
        "fleets.f.tags: has 7 tags with those of backends.verda, "
        "and verda takes 6 beside gpufleet's own. Remove 1."
    )
    assert error("verda", **volume("verda", tags=tags(7))).startswith("volumes.v.tags: has 7 tags, and")
    assert error({"verda": {"tags": tags(8)}}, **fleet(tags=tags(1))).startswith("backends.verda.tags: has 8")


@pytest.mark.parametrize("cloud", ["lambda", "verda"])
def test_a_tag_that_only_warns_on_gcp_is_an_error_on_a_newer_cloud(cloud):
    assert "gcp refuses" in read("gcp", **fleet(tags={"1St": "x"})).warnings[0]
    assert error(cloud, **fleet(tags={"1St": "x"})).startswith(f"fleets.f.tags.1St: {cloud} refuses this tag")


@pytest.mark.parametrize(
    "entry",
    [
        {"creds": {"type": "api_key", "api_key": KEY}},
        {"creds": KEY},
        {"api_key": KEY},
        {"key": KEY},
        {"API-KEY": UNKNOWN},
        {"client_secret": KEY},
        {"client_id": KEY},
        {"api_key": "${{ secrets.KEY }}"},
        KEY,
    ],
)
@pytest.mark.parametrize(
    ("cloud", "variable"),
    [("runpod", "RUNPOD_API_KEY"), ("lambda", "LAMBDA_API_KEY"), ("verda", "VERDA_CLIENT_SECRET")],
)
def test_credentials_are_refused_with_where_they_belong_and_never_repeated(cloud, variable, entry):
    said = error({cloud: entry})
    assert variable in said and KEY[4:12] not in said


def test_an_unknown_key_is_answered_with_only_the_keys_that_the_cloud_takes():
    said = error({"runpod": {"community_cloud": False}})
    assert said.endswith("Use one of: prices, proxy_jump, regions, startup_script.")


def test_an_alias_gives_the_same_desired_state():
    def desired(name):
        config = fleet(backends=[name], image={name: "ubuntu"}) | job(backends=name.upper()) | volume(name)
        spec = read({name: {"regions": "r-1"}}, **config)
        assert spec.warnings == []
        return desired_state_of(spec)

    assert desired("datacrunch") == desired("verda")
    assert desired("datacrunch").cloud_fleets[0].images == {"verda": "ubuntu"}


def test_a_cloud_cannot_be_given_under_both_names():
    assert error("verda datacrunch") == (
        'backends.verda: "verda" is already declared at backends.datacrunch. Rename or remove one.'
    )
    said = error("verda", **fleet(image={"verda": "a", "datacrunch": "b"}))
    assert said == "fleets.f.image.datacrunch: is another name of verda, which is here too. Keep one."


def test_a_filter_may_still_name_clouds_that_the_stack_does_not_declare():
    def with_backends(*names):
        asks = {"backends": names, "spot_policy": "spot"}
        return read("aws", **fleet(**asks, placement="cluster", tags={"Team": "x"}), **job(**asks, nodes=2))

    wide = with_backends("runpod", "aws", "lambda", "verda", "datacrunch")
    assert len(wide.warnings) == 3 and all("Declare it under" in warning for warning in wide.warnings)
    assert (
        desired_state_of(wide).jobs[0].fingerprint
        == desired_state_of(with_backends("aws")).jobs[0].fingerprint
    )
