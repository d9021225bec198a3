"""Shares out what the machines have cost among the runs that held them. What is left is idle time."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

from gpufleet.model.billing import EarlierPrice, MachineRecord, Period
from gpufleet.model.members import base_name
from gpufleet.model.tasks import Share
from gpufleet.planning.nodes.billing import with_power_off

GroupBy = Literal["job", "fleet", "tag"]
_HOUR = 3600


@dataclass(frozen=True)
class Use:
    """The time for which one task held its share of a node."""

    job: str
    uid: str
    share: Share
    start: float
    end: float
    node: str
    mean_utilization: float | None = None


@dataclass
class Amount:
    dollars: float = 0.0
    gpu_hours: float = 0.0
    sampled_gpu_hours: float = 0.0  # those of the runs whose utilisation is known
    busy_gpu_hours: float = 0.0  # each of those times its run's utilisation

    def add(self, seconds: float, price: float, gpus: float, utilization: float | None = None) -> None:
        gpu_hours = seconds / _HOUR * gpus
        self.dollars += seconds / _HOUR * price
        self.gpu_hours += gpu_hours
        if utilization is not None:
            self.sampled_gpu_hours += gpu_hours
            self.busy_gpu_hours += gpu_hours * utilization / 100


@dataclass
class Spending:
    """The rows and the idle time add up to the total. Own hosts count only while a job runs on them."""

    rows: dict[str, Amount] = field(default_factory=lambda: defaultdict(Amount))
    total: Amount = field(default_factory=Amount)

    @property
    def idle(self) -> Amount:
        rows = self.rows.values()
        dollars, gpu_hours = sum(row.dollars for row in rows), sum(row.gpu_hours for row in rows)
        return Amount(max(0.0, self.total.dollars - dollars), max(0.0, self.total.gpu_hours - gpu_hours))


def mean_utilization(amounts: Collection[Amount]) -> float | None:
    """Returns the mean utilisation in percent, weighted by GPU time, or None if none of it is known."""
    sampled = sum(amount.sampled_gpu_hours for amount in amounts)
    return 100 * sum(amount.busy_gpu_hours for amount in amounts) / sampled if sampled else None


def spending(
    machines: Sequence[MachineRecord], uses: Iterable[Use], by: GroupBy, since: float, now: float
) -> Spending:
    """Returns what was spent between the two times. A run pays for its part of a machine while that is on."""
    result, by_uid = Spending(), defaultdict(list)
    for machine in machines:
        by_uid[machine.uid.lower()].append(machine)
        for seconds, price in _seconds_by_price(machine, since, now):
            result.total.add(seconds, price, machine.gpus)
    for use in uses:
        start, end, gpus = max(since, use.start), min(now, use.end), len(use.share.gpus)
        for machine in by_uid[use.uid.lower()]:
            for seconds, price in _seconds_by_price(machine, start, end):
                row = result.rows[_row_name(by, use.job, machine.fleet, machine.tags)]
                row.add(seconds, price * _part_of(machine, use.share), gpus, use.mean_utilization)
        if end > start and not by_uid[use.uid.lower()]:  # a user's own host, or a machine with no record
            fleet = use.node.rpartition("-")[0]
            result.rows[_row_name(by, use.job, fleet, {})].add(end - start, 0.0, gpus, use.mean_utilization)
            result.total.add(end - start, 0.0, gpus)
    return result


def as_vanished(machine: MachineRecord, powered_off_at: float | None, last_use: float) -> MachineRecord:
    """Returns the record of a machine whose cloud did not say when it stopped, with an estimate."""
    *earlier, last = machine.periods
    periods = (*earlier, Period(last.start, max(last.end or last.start, last_use), is_estimate=True))
    return replace(machine, periods=with_power_off(periods, powered_off_at) if powered_off_at else periods)


def in_hundredths(values: Sequence[float]) -> list[int]:
    """Rounds the values to hundredths so that they add up to their rounded sum."""
    rounded = [int(value * 100) for value in values]
    by_remainder = sorted(range(len(values)), key=lambda index: rounded[index] - values[index] * 100)
    for index in by_remainder[: round(sum(values) * 100) - sum(rounded)]:
        rounded[index] += 1
    return rounded


def _seconds_by_price(machine: MachineRecord, start: float, end: float) -> Iterator[tuple[float, float]]:
    """Yields how long the machine was on between the two times, with the price, for each that it had."""
    for each in (*machine.earlier_prices, EarlierPrice(machine.price, end)):
        if seconds := _seconds_on(machine.periods, start, min(end, each.until)):
            yield seconds, each.price
        start = max(start, each.until)


def _seconds_on(periods: Iterable[Period], start: float, end: float) -> float:
    return sum(max(0.0, min(end, period.end or end) - max(start, period.start)) for period in periods)


def _part_of(machine: MachineRecord, share: Share) -> float:
    """Returns how much of a machine a share is: by its GPUs, or with none by its memory."""
    if share.whole_host:
        return 1.0
    return len(share.gpus) / machine.gpus if machine.gpus else share.memory_mib / machine.memory_mib


def _row_name(by: GroupBy, job: str, fleet: str, tags: dict[str, str]) -> str:
    if by == "tag":
        return ", ".join(f"{key}={value}" for key, value in sorted(tags.items())) or "(no tags)"
    return base_name(job) if by == "job" else fleet
