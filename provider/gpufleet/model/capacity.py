"""What Offers observes, and the capacity plan that it makes."""

from dataclasses import dataclass, field

from gpufleet.model.cloud import Account, Disk, LaunchSettings, Ref
from gpufleet.model.desired import Volume
from gpufleet.model.nodes import Event, Node, Probes
from gpufleet.model.offers import Offer, Reservation
from gpufleet.model.orders import Order
from gpufleet.model.placement import Placement, Unplaced
from gpufleet.model.runs import RunRecord
from gpufleet.model.waking import WakeReport


@dataclass(frozen=True)
class Observation:
    """What the clouds and the hosts report of a stack now."""

    nodes: tuple[Node, ...] = ()  # every host and machine that may be the stack's
    probes: Probes = field(default_factory=dict)
    impaired: frozenset[Ref] = frozenset()
    disks: dict[str, Disk] = field(default_factory=dict)  # by volume name
    shim_version: str = ""  # ours
    # Why each cloud could not be asked. Its nodes and disks are then as the previous plan had them.
    failed_backends: dict[str, str] = field(default_factory=dict)
    woken: WakeReport = WakeReport()


@dataclass(frozen=True)
class AccountRegions:
    """The regions of one account where the stack may have made something."""

    account: Account
    regions: tuple[str, ...]


@dataclass(frozen=True)
class FleetProgress:
    """How far a cloud fleet has come towards its `nodes.target`, and its orders' generation."""

    target: int | None = None  # the last `nodes.target` that was carried out
    ordered_target: int | None = None  # the one that the last order was to reach
    generation: int = 0


@dataclass(frozen=True)
class FailedNode:
    """A node that was released for being unhealthy when new."""

    uid: str
    name: str
    fleet: str
    backend: str
    instance_type: str
    offer_key: str
    reason: str
    in_script: bool  # its startup script failed, which is no fault of its offer's
    settings: str  # a digest of its fleet and its launch settings; it counts only while they are the same


@dataclass(frozen=True)
class VainPurchase:
    """A node that could not take the job for which it was bought."""

    uid: str
    backend: str
    reason: str
    resources: str  # a digest of the job's
    settings: str  # as of a FailedNode
    is_cut: bool  # into MIG slices, as the fleet's next node would be


@dataclass(frozen=True)
class ReservationUse:
    """An active reservation. Its free slots are those that stay empty once the plan is carried out."""

    reservation: Reservation
    price: float | None = None  # of one slot; looked up only where some are empty


@dataclass(frozen=True)
class CapacityPlan:
    """Which nodes stay, go and are bought. It is stored, as the next plan's memory of the nodes."""

    nodes: tuple[Node, ...] = ()  # those that stay
    planned: tuple[Node, ...] = ()  # those to buy
    leaving: tuple[Node, ...] = ()
    unseen: tuple[Node, ...] = ()  # planned earlier, and perhaps bought in a cloud that could not be asked
    orders: dict[str, Order] = field(default_factory=dict)  # by fleet
    release_first: tuple[str, ...] = ()  # uids of nodes whose reservation slots an order needs
    blocked_fleets: tuple[
        str, ...
    ] = ()  # those that a fault, or their wait, keeps from buying what they need
    waiting: dict[str, Offer] = field(default_factory=dict)  # by fleet, in a reservation that starts later
    reservations: tuple[ReservationUse, ...] = ()
    failures: tuple[FailedNode, ...] = ()
    vain_purchases: dict[str, VainPurchase] = field(default_factory=dict)  # by fleet
    undelivered_containers: dict[str, int] = field(default_factory=dict)  # orders in vain, by digest
    failed_backends: tuple[str, ...] = ()  # the clouds that could not be asked
    record: RunRecord = RunRecord()  # with what the hosts have just reported, for the program to save
    placements: dict[str, tuple[Placement, ...]] = field(default_factory=dict)  # of the waiting jobs
    unplaced: dict[str, Unplaced] = field(default_factory=dict)
    optimal: bool = True  # this and the two bounds are those of `Solution`
    gpu_bound: int = 0
    cost_bound: float = 0.0
    volumes: tuple[Volume, ...] = ()
    disks: dict[str, Disk] = field(default_factory=dict)
    lost_volumes: tuple[str, ...] = ()  # their disks no longer exist
    spare_zones: dict[str, str] = field(default_factory=dict)  # for zoneless volumes that no job uses
    fleets: dict[str, FleetProgress] = field(default_factory=dict)
    # What each fleet last ordered with, by "BACKEND/REGION".
    ordered_with: dict[str, dict[str, LaunchSettings]] = field(default_factory=dict)
    former_names: dict[str, tuple[str, ...]] = field(default_factory=dict)  # by fleet, the latest first
    # The price of each fleet's dearest offer, as of the last edit or purchase.
    top_prices: dict[str, float] = field(default_factory=dict)
    territories: tuple[AccountRegions, ...] = ()  # the regions that were planned for
    abandoned: tuple[AccountRegions, ...] = ()  # no longer configured and empty: to sweep and forget
    retiring: tuple[AccountRegions, ...] = ()  # no longer configured: to sweep once their nodes are released
    events: tuple[Event, ...] = ()
    faults: tuple[str, ...] = ()  # warnings in a preview, with which an update fails at its end
    warnings: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()
