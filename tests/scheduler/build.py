"""Short ways to write scheduling problems."""

from gpufleet.convert.requirements import requirements_of
from gpufleet.model.desired import Job, VolumeUse
from gpufleet.model.hardware import Gpu, Shape
from gpufleet.model.offers import Offer, Reservation
from gpufleet.model.placement import Host, Problem, UsedShare
from gpufleet.model.requirements import Requirements, Span
from gpufleet.model.tasks import Share
from gpufleet.scheduler.solve import solve
from gpufleet.scheduler.topology import lay_out
from gpufleet.shim.shares import share_of
from gpufleet.spec.resources import ResourcesSpec

GB = 1024


def shape(gpus=8, name="H100", cpus=None, memory_gb=None, vendor="nvidia", gpu_mib=80 * GB, **fields):
    cards = tuple(Gpu(vendor, name, gpu_mib, index) for index in range(gpus))
    return Shape(cpus or 8 * max(1, gpus), (memory_gb or 64 * max(1, gpus)) * GB, cards, **fields)


def host(name, gpus=8, blocks=None, running=None, fleet="lab", hardware=None, **fields):
    """Returns a host. `running` maps jobs to the blocks that they hold."""
    hardware = hardware or shape(gpus)
    blocks = blocks or len(hardware.gpus) or hardware.cpus
    layout = lay_out(hardware, fields.get("facts"), blocks)
    held = tuple(
        UsedShare(job, Share(**share_of(layout.as_json(), numbers)))
        for job, numbers in (running or {}).items()
    )
    return Host(name, fleet, hardware, blocks, held=held, **fields)


def flexible(name, hardware, held=(), **fields):
    return Host(name, "lab", hardware, max(1, len(hardware.gpus)), held=tuple(held), flexible=True, **fields)


def cloud_host(name, zone="east-a", **fields):
    return host(name, backend="aws", region="east", zone=zone, **fields)


def job(name, gpus=1, model=None, needs=None, **fields):
    wanted = {"gpu_count": Span(gpus), "gpu_names": (model,) if model else None, **(needs or {})}
    return Job(name, Requirements(**wanted), **fields)


def written(name, **resources):
    """Returns a job with these `resources`, as a stack file has them."""
    return Job(name, requirements_of(ResourcesSpec.model_validate(resources)))


def offer(price, gpus=1, name="H100", region="east", hardware=None, instance_type=None, **fields):
    fields.setdefault("zones", (f"{region}-a", f"{region}-b"))
    hardware = hardware or shape(gpus, name, disk_gb=100)
    return Offer("aws", region, instance_type or f"{name.lower()}.{gpus}", hardware, price, **fields)


def reserved(price, id, free, gpus=1, zone="east-a"):
    slots = Reservation(id, "aws", "east", zone, f"h100.{gpus}", "active", free, free)
    return offer(price, gpus, zones=(zone,), reservation=slots)


def mount(*names, read_only=False):
    return VolumeUse(f"/{names[0]}", (names,), read_only)


def plan(jobs, hosts=(), pools=(), volumes=(), budget=None):
    return solve(Problem(tuple(jobs), tuple(hosts), tuple(pools), tuple(volumes), budget))


def nodes_of(solution):
    """Returns, for each job, its nodes in rank order with spaces between."""
    return {name: " ".join(p.node for p in ranks) for name, ranks in solution.placements.items()}


def bought(solution):
    return sorted(purchase.offer.instance_type for purchase in solution.purchases)
