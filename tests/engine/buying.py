"""Fleets for the engine tests, and ways to set and read an emulated market."""


def bare(nodes, gpu="L4:1", **keys):
    return {"nodes": nodes, "resources": {"gpu": gpu}, "shim": False, **keys}


def sell_out(rig, *types, regions=None):
    for region in regions or rig.regions:
        for zone in rig.zones_by_region[region]:
            for kind in types:
                rig.set_capacity(zone, kind.name, 0)


def ids(project):
    return {name: node["instance_id"] for name, node in project.nodes.items()}


def live(rig):
    return {machine.id for machine in rig.machines()}


def addresses(rig):
    """Returns the machine that has each one, or None."""
    return [helper.extra.get("machine") for helper in rig.helpers() if helper.kind == "address"]
