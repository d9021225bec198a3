"""In a preview, any value may come from a resource that doesn't exist yet."""

import operator
from functools import reduce

import pytest

from gpufleet.convert import desired_state_of, programs_of, resolve_fleet_envs
from gpufleet.spec import UNKNOWN, is_unknown, parse_stack
from tests.spec.stacks import (
    BASE,
    EVERY_KEY,
    cloud_fleet,
    errors,
    job,
    paths_in,
    program,
    replaced,
    stack,
    with_fleet,
    with_job,
)

LEAVES = [
    path
    for path in paths_in(EVERY_KEY)
    if not isinstance(reduce(operator.getitem, path, EVERY_KEY), dict | list)
]


def read(config):
    spec = parse_stack(config, BASE)
    return desired_state_of(spec), programs_of(spec, {}, BASE), resolve_fleet_envs(spec, {})


@pytest.mark.slow
def test_any_one_value_may_be_unknown():
    for path in LEAVES:
        wants, programs, _ = read(replaced(EVERY_KEY, path, UNKNOWN))
        assert (len(wants.accounts), len(wants.volumes), list(programs)) == (3, 2, ["j"]), path
        assert len(wants.cloud_fleets) + len(wants.host_fleets) == 4, path


def test_all_values_may_be_unknown_at_once():
    wants, programs, _ = read(reduce(lambda config, path: replaced(config, path, UNKNOWN), LEAVES, EVERY_KEY))
    assert [len(fleet.hosts) for fleet in wants.host_fleets] == [1, 2, 2]
    assert programs["j"].image == UNKNOWN


def test_text_keeps_it_and_the_rest_takes_defaults():
    host = {"hostname": UNKNOWN, "port": UNKNOWN, "internal_ip": UNKNOWN, "blocks": UNKNOWN}
    (fleet,) = desired_state_of(stack(**with_fleet(blocks=2, ssh_config={"hosts": [host, host]}))).host_fleets
    assert [(h.route.identity, h.blocks, h.internal_ip) for h in fleet.hosts] == [
        (f"{UNKNOWN}:22", 2, None)
    ] * 2
    assert cloud_fleet(regions=[UNKNOWN], max_price=UNKNOWN, idle_duration=UNKNOWN) == cloud_fleet()
    assert program(env={"URL": f"http://{UNKNOWN}/"}, ports=[UNKNOWN, 80]) == program(
        env=[f"URL=http://{UNKNOWN}/"], ports=[80]
    )
    assert is_unknown(job(commands=[f"ping {UNKNOWN}"]).fingerprint)


def test_an_unknown_map_of_secrets_has_every_name():
    spec = stack(secrets=UNKNOWN, **with_job(env={"X": "${{ secrets.ANY }}"}))
    assert programs_of(spec, {}, BASE)["j"].env == {"X": UNKNOWN}


def test_it_hides_no_error_beside_it():
    host = {"hostname": UNKNOWN, "prot": UNKNOWN}
    found = errors(
        **with_fleet(ssh_config={"hosts": [host]}), **with_job(ports=[UNKNOWN, 0], user={"a": UNKNOWN})
    )
    assert [error.split(": ")[0] for error in found] == [
        "fleets.f.ssh_config.hosts[0].prot",
        "jobs.j.ports[1].container_port",
        "jobs.j.user",
    ]
