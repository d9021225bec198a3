"""The orders that Offers gives a Launch, and the nodes that come of them."""

from dataclasses import dataclass, field

from gpufleet.model.access import Route
from gpufleet.model.cloud import Container, Machine, Ref
from gpufleet.model.hardware import HostFacts
from gpufleet.model.offers import Offer
from gpufleet.model.requirements import Retry
from gpufleet.model.workloads import Workload


@dataclass(frozen=True)
class Batch:
    """The nodes of an order that the same offers can serve."""

    slots: tuple[int, ...]
    offers: tuple[Offer, ...]  # in the order to try; each has its zones
    stands_for: tuple[int, ...] = ()  # by offer: the planned nodes whose jobs one machine holds; else one
    at_least: int = 0  # the machines that it needs however large they are
    workloads: tuple[Workload, ...] = ()  # by offer, if any of them has one


@dataclass(frozen=True)
class Order:
    """The nodes to buy for one fleet, and the terms on which to buy them."""

    fleet: str
    batches: tuple[Batch, ...] = ()  # a cluster has one
    required: int = 0  # with fewer new nodes than this, all are terminated and the launch fails
    generation: int = 0  # part of each token: the same after an interrupted `up`, new after a finished one
    cluster: bool = False
    group: Ref | None = None  # the group of the cluster's kept nodes
    grows_cluster: bool = False  # kept nodes fix the group, even where that is none
    shim: bool = True  # wait for SSH
    retry: Retry | None = None
    tags: dict[str, str] = field(default_factory=dict)  # the fleet's, and STACK_TAG; an account's beat them
    existing: tuple[Ref, ...] = ()  # older machines in the fleet or with its tag; never adopted or ended
    spent_tokens: tuple[str, ...] = ()  # on GCP and Azure they would make a new machine with an old one's id
    spend_limit: float | None = None  # for the new nodes together
    capped: bool = False  # `max_offers` left offers out
    adopts: bool = True  # not after an edit of the settings that an interrupted `up` launched with
    member: Ref | None = None  # one of the cluster's kept nodes
    node_identities: dict[str, str] = field(default_factory=dict)  # the fleet's own, by backend
    images: dict[str, str] = field(default_factory=dict)  # the fleet's own
    startup_script: str | None = None  # likewise
    # It repeats an unfinished order with other spot offers or caps, and so with other tokens.
    spot_moved: bool = False
    disks: dict[str, Ref] = field(default_factory=dict)  # of its workloads' volumes, once those are made
    # By digest. They hold secrets, so a Launch adds them only as it buys.
    containers: dict[str, Container] = field(default_factory=dict, repr=False)


@dataclass(frozen=True)
class LaunchedNode:
    """A machine that a launch bought, with its offer and what its first probe found."""

    machine: Machine
    offer: Offer
    route: Route | None = None  # with the keys seen at first contact; None with `shim: false`
    facts: HostFacts | None = None
