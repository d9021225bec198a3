"""The keys that give nodes an identity, from the stack file to the launch."""

from dataclasses import replace

import pytest

from gpufleet.model.backends import identity_key
from gpufleet.spec.diagnostics import SpecError
from gpufleet.spec.load import parse_stack
from tests.engine.test_drift import WITH_AN_UNKNOWN, outdated
from tests.rigs.paper_stack import PaperStack, cloud_fleet

KEY = "iam_instance_profile"
AZURE_ID = (
    "/subscriptions/11111111-2222-3333-4444-555555555555/resourcegroups/ml/providers/"
    "Microsoft.ManagedIdentity/userAssignedIdentities/trainer"
)


def identities(stack):
    return sorted((machine.fleet, machine.node_identity) for machine in stack.cloud.live())


@pytest.fixture
def stack(tmp_path):
    stack = PaperStack(tmp_path, "Deployment")
    stack.config["backends"]["aws"][KEY] = "reader"
    stack.config["fleets"] = {"own": cloud_fleet(1, **{KEY: "writer"}), "pool": cloud_fleet(1)}
    stack.up()
    return stack


def test_a_fleets_identity_beats_the_backends_and_an_edit_outdates_the_nodes_that_had_it(stack):
    assert identities(stack) == [("own", "writer"), ("pool", "reader")]
    backend, own, pool = stack.config["backends"]["aws"], *stack.config["fleets"].values()
    backend[KEY] = "other"
    assert f"pool-0 is outdated: an edit of {KEY} in backends.aws acts" in stack.up().text
    assert outdated(stack) == {"pool-0": (KEY,)}

    pool[KEY], own[KEY], backend["user"] = "reader", "admin", "ops"
    assert f"own-0 is outdated: an edit of {KEY} in fleets.own and user in backends.aws" in stack.up().text
    assert outdated(stack)["pool-0"] == ("user",), "it has only moved from the backend to the fleet"

    del backend["user"], backend[KEY], pool[KEY]
    own["on_drift"] = "replace"
    assert f"an edit of {KEY} in backends.aws or fleets.pool" in stack.up().text
    assert identities(stack) == [("own", "admin"), ("pool", "reader")]


@pytest.mark.parametrize(("entry", "node"), [("backends.aws", "pool-0"), ("fleets.own", "own-0")])
def test_an_identity_that_a_preview_does_not_know_makes_nothing_outdated(stack, entry, node):
    for fleet in stack.config["fleets"].values():
        fleet["on_drift"] = "replace"
    program = (WITH_AN_UNKNOWN % KEY).replace('"backends"]["aws"', '"{}"]["{}"'.format(*entry.split(".")))
    (stack.root / "__main__.py").write_text(program)
    preview = stack.preview()
    assert "outdated" not in preview.text and preview.steps_of("Instance") == {}
    assert preview.text.count("this preview does not know") == 1
    assert f"{entry}: this preview does not know {KEY} yet" in preview.text
    assert f"applies to {node}." in preview.text


def check(backend, value, folder):
    keys = {identity_key(backend): value}
    return parse_stack({"backends": {backend: keys}, "fleets": {"pool": {"nodes": 1, **keys}}}, folder)


@pytest.mark.parametrize(
    ("backend", "value"),
    [
        ("aws", "arn:aws-cn:iam::123456789012:instance-profile/team/trainer"),
        ("gcp", "123-compute@developer.gserviceaccount.com"),
        ("azure", "ML(dev)/trainer"),
        ("azure", AZURE_ID),
    ],
)
def test_the_forms_of_an_identity(backend, value, tmp_path):
    spec = check(backend, value, tmp_path)
    assert getattr(spec.backends[backend], identity_key(backend)) == value
    assert spec.backends[backend].options == {}


@pytest.mark.parametrize(
    ("backend", "value", "fix"),
    [
        ("aws", "arn:aws:iam::123456789012:role/trainer", "instance-profile/NAME"),
        ("gcp", "trainer", "NAME@PROJECT"),
        ("azure", "trainer", "RESOURCE_GROUP/NAME"),
    ],
)
def test_a_bad_identity_names_the_key_the_value_and_the_fix(backend, value, fix, tmp_path):
    with pytest.raises(SpecError) as raised:
        check(backend, value, tmp_path)
    for entry in (f"backends.{backend}", "fleets.pool"):
        assert f'{entry}.{identity_key(backend)}: "{value}"' in str(raised.value)
    assert fix in str(raised.value)


def test_a_node_that_is_only_assumed_to_have_its_fleets_identity_is_outdated(stack):
    """That is assumed of a node from a release that kept no settings, in the `up` that adds the key."""
    stack.up()
    [machine] = [machine for machine in stack.cloud.live() if machine.fleet == "own"]
    stack.cloud.vms[machine.ref.id] = replace(machine, node_identity="")
    stack.up()
    assert outdated(stack) == {"own-0": (KEY,)}
    del stack.config["fleets"]["own"][KEY], stack.config["backends"]["aws"][KEY]
    stack.up()
    assert "own-0" not in outdated(stack)
