"""Which listed cloud resources are orphans."""

from gpufleet.model.cloud import AuxResource, Machine, Ref
from gpufleet.views.orphans import RegionListing, freed_since, orphans_in


def test_aux_resources_that_a_machine_in_state_may_need_are_no_orphans():
    def ref(name):
        return Ref("gcp", "r", "", name)

    machine = Machine(ref("VM"), "us", "f", 0, "", "", "", "running", "", 0.0)
    firewall, spare = AuxResource(ref("rule"), "us", "firewall"), AuxResource(ref("a"), "us", "address")
    bound = AuxResource(ref("b"), "us", "address", in_use=True)
    listing = RegionListing(machines=(machine,), aux_resources=(firewall, spare, bound))
    assert orphans_in(listing, [ref("vm")], {"us"}) == [spare]
    assert orphans_in(listing, [], {"us"}) == [machine, firewall, spare, bound]
    assert orphans_in(listing, [], {"them"}) == []
    assert orphans_in(RegionListing(aux_resources=(firewall,)), [ref("vm")], {"us"}, nodes=[machine]) == []

    freed, new = AuxResource(ref("b"), "us", "address"), AuxResource(ref("c"), "us", "address")
    assert freed_since(listing, RegionListing(aux_resources=(firewall, freed, new)), {"us"}) == [freed]
