"""Bad configuration: each error has its key, its value and its fix, and no secret."""

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from gpufleet.convert import desired_state_of, programs_of, resolve_fleet_envs
from gpufleet.spec import UNKNOWN, SpecError, parse_stack
from tests.spec.stacks import BASE, EVERY_KEY, errors, paths_in, replaced, stack, with_fleet, with_job


def hosts(*entries, **keys):
    return with_fleet(ssh_config={"hosts": list(entries), **keys})


def volume(**keys):
    return {"volumes": {"v": {"backend": "aws", "region": "r", "size": 1, **keys}}}


def aws(**keys):
    return {"backends": {"aws": keys}, "volumes": {}}


@pytest.mark.parametrize(
    ("config", "path", "words"),
    [
        ({"fleet": {}}, "fleet", "Did you mean fleets?"),
        ({"outputs": "sumary"}, "outputs", '"sumary" is not a choice here. Did you mean summary?'),
        (with_fleet(nodes=1, on_drift="replace_idle"), "fleets.f.on_drift", "Did you mean replace-idle?"),
        (with_fleet(local=True, on_drift="keep"), "fleets.f.on_drift", "only for cloud fleets"),
        (with_fleet(nodes=1, renamed_from="f"), "fleets.f.renamed_from", '"f" is its present name'),
        (with_job(renamed_from="Old"), "jobs.j.renamed_from", '"Old" is not a name'),
        (
            {"jobs": {"a": {"image": "i"}, "b": {"image": "i", "renamed_from": "a"}}},
            "jobs.b.renamed_from",
            '"a" is still declared at jobs.a. Remove',
        ),
        (
            {"fleets": {"a": {"nodes": 1, "renamed_from": "c"}, "b": {"local": True, "renamed_from": "c"}}},
            "fleets.b.renamed_from",
            '"c" is also given at fleets.a.renamed_from',
        ),
        ({"budget": "1,5"}, "budget", '"1,5" is not a price'),
        ({"timeouts": {"boot": 0}}, "timeouts.boot", "0 leaves no time"),
        ({"jobs": ["a"]}, "jobs", "a list is not a map"),
        ({"jobs": {"My_Job": {"image": "i"}}}, "jobs.My_Job", '"My_Job" is not a name'),
        ({"jobs": {"j": None}}, "jobs.j", "nothing to run"),
        ({"include": "absent.yml"}, "absent.yml", "cannot read /project/absent.yml"),
        ({"backends": {"aws": {}, "vultr": {}}}, "backends.vultr", "does not support"),
        ({"backends": {"aws": {}, "gpc": {}}}, "backends.gpc", "Did you mean gcp?"),
        (
            {"backends": {"aws": {}, "azure": {"network": "default"}}},
            "backends.azure.network",
            "Write managed",
        ),
        (aws(project="p"), "backends.aws.project", "unknown key"),
        (aws(regions="a, b"), "backends.aws.regions[0]", "[a, b]"),
        (aws(network=["s"]), "backends.aws.network", "names no region"),
        (aws(regions=["a", "b"], network={"a": ["s"]}), "backends.aws.network", 'no entry for "b"'),
        (aws(tags={"gpufleet-owner": "x"}), "backends.aws.tags.gpufleet-owner", "another name"),
        (with_fleet(), "fleets.f", "needs one of"),
        (with_fleet(nodes=1, local=True), "fleets.f", "nodes and local"),
        (with_fleet(nodes=".."), "fleets.f.nodes", '".." is not a count'),
        (with_fleet(nodes="4..2"), "fleets.f.nodes", "minimum above"),
        (with_fleet(nodes=True), "fleets.f.nodes", "true is not a count"),
        (with_fleet(nodes={"min": 2, "max": 1}), "fleets.f.nodes", "min 2, target 2 and max 1"),
        (with_fleet(nodes={"mn": 2}), "fleets.f.nodes.mn", "Did you mean min?"),
        (with_fleet(nodes=1, blocks=1.5), "fleets.f.blocks", "1.5 is not allowed"),
        (with_fleet(nodes=1, idle_duration="1.5h"), "fleets.f.idle_duration", "1h30m"),
        (with_fleet(nodes=1, env={"A": 1}), "fleets.f.env", "only for SSH"),
        (with_fleet(nodes=1, max_price=0), "fleets.f.max_price", "above 0"),
        (with_fleet(nodes=1, spot_policy="ondemand"), "fleets.f.spot_policy", "Did you mean on-demand?"),
        (with_fleet(nodes=1, spot_policy="spot", reservation="r"), "fleets.f.spot_policy", "reservation"),
        (with_fleet(nodes=1, backends=["gcp"]), "fleets.f.backends", "gpufleet:backends"),
        (with_fleet(nodes=1, backends=["nebius"]), "fleets.f.backends", '"nebius" is a backend that'),
        ({**with_fleet(nodes=1), "backends": {}, "volumes": {}}, "fleets.f", "no backends"),
        (with_fleet(local=True, max_price=1), "fleets.f.max_price", "only for cloud"),
        ({"fleets": {"a": {"local": True}, "b": {"local": True}}}, "fleets.b.local", "fleets.a.local"),
        (hosts(), "fleets.f.ssh_config.hosts", "empty"),
        (hosts("h", "me@H:22"), "fleets.f.ssh_config.hosts[1]", "h:22 is already at"),
        (hosts("-oProxyCommand=x"), "fleets.f.ssh_config.hosts[0].hostname", "is not a host"),
        (hosts("h", port=70000), "fleets.f.ssh_config.port", "from 1 to 65535"),
        (
            hosts("h", identity_file="k", ssh_key="${{ secrets.A }}"),
            "fleets.f.ssh_config.ssh_key",
            "Keep one",
        ),
        (hosts("h", ssh_key="${{ secrets.KEY }}"), "fleets.f.ssh_config.ssh_key", "gpufleet:secrets.KEY"),
        (
            hosts({"hostname": "h", "host_key": "SHA256:x"}),
            "fleets.f.ssh_config.hosts[0].host_key",
            "keyscan",
        ),
        (
            hosts({"hostname": "h", "host_key": "${{ secrets.A }}"}),
            "fleets.f.ssh_config.hosts[0].host_key",
            "not a public key",
        ),
        (
            hosts({"hostname": "a", "internal_ip": "10.0.0.1"}, "b"),
            "fleets.f.ssh_config.hosts[1].internal_ip",
            "all hosts or none",
        ),
        (volume(size=None), "volumes.v.size", "required"),
        (volume(size="500MB"), "volumes.v.size", "less than 1GB"),
        (volume(backend="gcp"), "volumes.v.backend", "gpufleet:backends"),
        ({**aws(regions=["a"]), **volume()}, "volumes.v.region", "backends.aws.regions"),
        (volume(auto_cleanup_duration="1d"), "volumes.v.auto_cleanup_duration", "not supported"),
        (with_job(name="k"), "jobs.j.name", "differs"),
        (with_job(resources={"memroy": 1}), "jobs.j.resources.memroy", "Did you mean memory?"),
        (with_job(resources={"shm_size": "16G"}), "jobs.j.resources.shm_size", "MB, GB or TB"),
        (with_job(resources={"gpu": "8:40"}), "jobs.j.resources.gpu", "count twice"),
        (with_job(resources={"gpu": "H100:"}), "jobs.j.resources.gpu", "empty part"),
        (with_job(commands=[{"echo a": "b"}]), "jobs.j.commands[0]", "Put quotes"),
        (with_job(commands=["x ${{ secrets.A }}"]), "jobs.j.commands[0]", "under env"),
        (with_job(env=["A=1", "A=2"]), "jobs.j.env.A", "twice"),
        (with_job(env={"X": "${{ secret.A }}"}), "jobs.j.env.X", "Did you mean secrets?"),
        (with_job(env={"X": "${{ secrets.a }}"}), "jobs.j.env.X", "Did you mean A?"),
        (with_job(fleets=["lab"]), "jobs.j.fleets[0]", '"lab" is not one of'),
        (with_job(volumes=["dta:/d"]), "jobs.j.volumes[0]", "Did you mean data?"),
        (with_job(volumes=["data-${{ dstack.job_num }}:/d"], nodes=3), "jobs.j.volumes[0]", '"data-2"'),
        (with_job(volumes=["/a:/b/../c"]), "jobs.j.volumes[0].path", "absolute"),
        (with_job(volumes=["/a:/d", "data:/d/"]), "jobs.j.volumes[1]", "repeats"),
        (with_job(ports=["80:1", "80:2"]), "jobs.j.ports[1]", "host port 80"),
        (with_job(nodes="1..2"), "jobs.j.nodes", "whole number"),
        (with_job(priority=101), "jobs.j.priority", "0 to 100"),
        (with_job(max_duration=-1), "jobs.j.max_duration", "write off"),
        (with_job(retry={"on_events": []}), "jobs.j.retry.on_events", "empty"),
        (with_job(python="3.12", image="i"), "jobs.j.python", "together with image"),
        (with_job(docker=True), "jobs.j.docker", "does not support"),
        (with_job(schedule={"cron": "* * * * *"}), "jobs.j.schedule", "does not support"),
    ],
)
def test_one_error(config, path, words):
    (error,) = errors(**config)
    assert error.startswith(f"{path}: ")
    assert words in error


def test_an_error_hides_no_other():
    found = errors(
        budgte=1,
        fleets={"f": {"nodes": "x", "env": ["A=1"]}},
        jobs={
            "j": {"priority": -1, "imag": "i", "fleets": ["f", "g"], "resources": {"cpu": "", "memory": ""}}
        },
    )
    assert [error.split(": ")[0] for error in found] == [
        "budgte", "fleets.f.nodes", "fleets.f.env", "jobs.j.imag", "jobs.j.priority", "jobs.j.resources.cpu",
        "jobs.j.resources.memory", "jobs.j", "jobs.j.fleets[1]",
    ]  # fmt: skip


@pytest.mark.parametrize(
    ("config", "path"),
    [
        ({"budget": UNKNOWN}, "budget"),
        (with_job(python=3.1), "jobs.j.python"),
        (with_job(setup=["x"], docker=False), "jobs.j.setup"),
        (with_job(commands=["x ${{ run.args }}"]), "jobs.j.commands[0]"),
        (with_job(resources={"gpu": "A100:80"}), "jobs.j.resources.gpu"),
        (with_fleet(nodes=1, backends=["aws", "vastai"]), "fleets.f.backends"),
        (with_fleet(nodes=1, backends=["aws", "gcp"]), "fleets.f.backends"),
        (volume(volume_id="vol-1"), "volumes.v.size"),
    ],
)
def test_what_is_ignored_is_named(config, path):
    (warning,) = stack(**config).warnings
    assert warning.startswith(f"{path}: ")


def test_jobs_may_name_fleets_from_elsewhere():
    assert parse_stack(with_job(fleets=["inventory"]), BASE, other_fleets=["inventory"]).jobs


MARKER = "hunter2"


@pytest.mark.parametrize(
    "config",
    [
        {"secrets": MARKER},
        {"secrets": {"A": [MARKER]}},
        {"secrets": {f"A={MARKER}": None}},
        {"secrest": {"A": MARKER}},
        with_job(env=f"A={MARKER}"),
        with_job(env=[f"A B={MARKER}", f"{MARKER}!"]),
        with_job(env={f"A={MARKER}": None}),
        with_job(env={"A": f"{MARKER}\0", "B": [MARKER], "C": MARKER + "${{ x.y }}"}),
        with_job(**{f"TOKEN={MARKER}": None}),
        with_job(registry_auth=f"me/{MARKER}"),
        with_job(registry_auth={"password": MARKER}),
        with_job(registry_auth={f"password:{MARKER}": None}),
        with_job(registry_auth={"username": "me", "pasword": MARKER}),
        with_job(repos=[f"https://{MARKER}@example.com"]),
        hosts("h", ssh_key=MARKER),
        hosts(f"me:{MARKER}@h"),
        hosts("h", password=MARKER),
        hosts("h", identity_file=f"-----BEGIN PRIVATE KEY-----\n{MARKER}"),
    ],
)
def test_secrets_stay_out_of_errors(config):
    assert MARKER not in "".join(errors(**config))


def test_secrets_stay_out_of_reprs():
    spec = stack(
        secrets={"A": MARKER},
        **with_job(env={"B": MARKER}, repos=f"https://{MARKER}@example.com/a"),
        **with_fleet(local=True, env={"B": MARKER}),
    )
    assert MARKER not in repr(
        (spec, desired_state_of(spec), programs_of(spec, {}, BASE), resolve_fleet_envs(spec, {}))
    )


def test_a_structure_that_holds_itself_is_refused():
    jobs = {}
    jobs["j"] = jobs
    assert "nested more than 32" in errors(jobs=jobs)[0]


scalars = st.none() | st.booleans() | st.integers() | st.floats() | st.text("a1.:/-$ {}", max_size=5)
keys = st.sampled_from(["min", "name", "size", "path", "private", "x", 1])
junk = st.recursive(
    scalars | st.just(UNKNOWN),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(keys, inner, max_size=2),
    max_leaves=3,
)


@pytest.mark.slow
@settings(max_examples=200)
@given(st.sampled_from(list(paths_in(EVERY_KEY))), junk)
@example(("backends", "aws"), {"min": UNKNOWN, 1: UNKNOWN})
def test_any_value_anywhere_is_read_or_refused(path, value):
    try:
        spec = parse_stack(replaced(EVERY_KEY, path, value), BASE)
        desired_state_of(spec), programs_of(spec, {}, BASE), resolve_fleet_envs(spec, {})
    except SpecError as error:
        assert all(": " in line and "is wrong: " not in line for line in error.errors)
