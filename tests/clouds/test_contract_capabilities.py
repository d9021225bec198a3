"""Each cloud's capabilities agree with its adapter's protocols, and with the calls that it lacks."""

import pytest

from gpufleet.clouds import protocol
from gpufleet.model.backends import capabilities
from tests.rigs.abilities import PROTOCOLS, has, protocols


def test_an_adapter_has_the_core_and_no_part_of_a_protocol_alone(backend, cloud):
    assert "Adapter" in protocols(backend)
    for name in protocols(backend):
        for call in PROTOCOLS[name]:
            # A subclass of a protocol inherits calls that do nothing.
            assert getattr(cloud, call).__func__ is not getattr(getattr(protocol, name), call), call


def test_capabilities_promise_exactly_the_protocols_that_the_adapter_has(backend):
    able, its = capabilities(backend), protocols(backend)
    promised = {
        "Storage": able.volumes is not None,
        "Attaching": able.volumes == "attached",
        "PlacementGroups": able.clusters,
        "Reservations": able.reservations,
        "Firewalls": able.networks,
    }
    assert {name: name in its for name in promised} == promised
    implied = {"Power": able.switches_off, "Boots": able.host_keys, "Retagging": able.tags}
    assert {name for name, is_needed in implied.items() if is_needed} <= its
    assert able.spot or "SpotPrices" not in its


def test_an_emulator_has_zones_and_fixed_disks_where_its_cloud_has(rig):
    able = capabilities(rig.backend)
    assert (rig.zones != ("",), rig.gpu_type.disk_gb is not None) == (able.zones, able.fixed_disks)


@pytest.mark.parametrize("backend", ["aws", "azure", "gcp"])
def test_a_large_cloud_is_left_out_of_no_test_of_an_optional_part(backend):
    assert protocols(backend) >= PROTOCOLS.keys() - {"SpotPrices"}
    assert has(
        backend, "zones", "spot", "tokens", "tags", "networks", "switches_off", "host_keys", "identity"
    )
    assert has(backend, "default_images", containers=False)
