"""The records that say what clouds sell."""

import hashlib
import math
from dataclasses import dataclass
from typing import Literal

from gpufleet.model.billing import EarlierPrice
from gpufleet.model.hardware import Shape


@dataclass(frozen=True)
class PriceRule:
    """One entry of a backend's `prices`. It matches the offers that meet all of its conditions."""

    instance_types: tuple[str, ...] | None = None
    regions: tuple[str, ...] | None = None
    spot: bool | None = None
    reservations: tuple[str, ...] | None = None
    price: float | None = None  # for one machine
    discount: float = 0.0  # the part of the list price that is not paid, where there is no `price`


@dataclass(frozen=True)
class Reservation:
    """Reserved capacity in one zone. One id can give several of these."""

    id: str  # as the user wrote it
    backend: str
    region: str
    zone: str | None  # None on a cloud that also reserves by region
    instance_type: str
    state: Literal["active", "not-started", "expired", "unusable"]
    total: int
    free: int
    starts_at: float | None = None
    ends_at: float | None = None
    gpu_name: str | None = None  # with `gpu_count`, only where the instance type leaves them open
    gpu_count: int | None = None
    own_placement: bool = False  # our placement group must stay out of it
    detail: str = ""  # why it is unusable
    returning: int = 0  # how many of `free` our own nodes have yet to give up
    platform: str = ""  # what its machines' image must be, if the default images are not that


@dataclass(frozen=True)
class Offer:
    """An instance type that a cloud sells in one region, at one price."""

    backend: str
    region: str
    instance_type: str
    shape: Shape
    price: float  # what the account pays
    spot: bool = False
    # None until the cloud is asked, unless the catalog lists zones. ("",) is a region with no zones.
    zones: tuple[str, ...] | None = None
    reservation: Reservation | None = None
    reservation_only: bool = False  # not sold outside a reservation
    unavailable: Literal["no-quota", "reservation-full", "not-started", "refused", "unhealthy"] | None = None
    clusterable: bool = True  # can be launched in a placement group
    disk_types: tuple[str, ...] | None = None  # the volume types that attach to it, best first; None is any
    list_price: float | None = None  # the cloud's own price, where a rule of `prices` gives another
    on_demand_price: float | None = None  # the list price of a spot offer's type on demand, if that is known
    cap: float | None = None  # the list price above which the cloud takes a spot machine back
    earlier_prices: tuple[EarlierPrice, ...] = ()  # of a node's offer, oldest first
    in_stock: bool | None = None  # None where the cloud doesn't tell, or was not asked
    flags: tuple[str, ...] = ()  # of its row in the catalog
    provider_data: str = ""  # likewise: the JSON text of what only its cloud's adapter reads

    def changed(self, **fields: object) -> "Offer":
        """Returns what `dataclasses.replace` does, which on a whole catalog takes longer than all else."""
        copy = object.__new__(Offer)
        vars(copy).update(vars(self), **fields)
        return copy

    @property
    def sold_out(self) -> bool:
        """Returns whether its cloud has said that it has none. That is a hint: a launch may still get one."""
        return self.in_stock is False

    @property
    def listed(self) -> float:
        """Returns its price before any rule of `prices`."""
        return self.price if self.list_price is None else self.list_price

    @property
    def ceiling(self) -> float:
        """Returns what the account pays for spot at its cap or at the price on demand, whichever is less."""
        # Spot is never dearer than on demand, so a catalog that says so is out of date.
        on_demand = self.on_demand_price if (self.on_demand_price or 0) > self.listed else None
        most = min(self.cap or math.inf, on_demand or math.inf)
        return most * self.price / self.listed if self.price and self.listed else self.price

    @property
    def price_at_cap(self) -> float:
        """Returns what one machine counts for against the budget."""
        return self.price if self.cap is None else self.ceiling

    @property
    def in_any_zone(self) -> tuple[object, ...]:
        """Returns what is equal for the offers that differ only in their zones and prices."""
        return self.backend, self.region, self.key, self.spot, self.reservation and self.reservation.id

    @property
    def key(self) -> str:
        """Returns a hash that tells apart offers of one instance type with different GPUs.

        Machines carry it as a tag.
        """
        gpus = self.shape.gpus
        text = f"{self.instance_type}/{gpus[0].name if gpus else ''}/{len(gpus)}"
        return hashlib.sha256(text.encode()).hexdigest()[:10]
