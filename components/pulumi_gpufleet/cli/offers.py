"""`gpufleet offers` lists what the clouds sell."""

import json
import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from enum import Enum
from pathlib import Path
from typing import Annotated, Any

import typer

from gpufleet.clock import SYSTEM_CLOCK
from gpufleet.clouds.catalog.fetch import load_any_catalog, load_catalog
from gpufleet.clouds.catalog.search import find_offers
from gpufleet.clouds.catalog.stock import with_stock
from gpufleet.clouds.errors import AccessDenied
from gpufleet.clouds.protocol import Cloud
from gpufleet.clouds.registry import connect
from gpufleet.clouds.retry import with_retries
from gpufleet.errors import GpufleetError
from gpufleet.model.backends import CLOUDS, canonical, capabilities
from gpufleet.model.cloud import Account
from gpufleet.model.desired import CloudFleet
from gpufleet.model.offers import Offer
from gpufleet.model.requirements import Filters, Requirements, Span, SpotPolicy
from gpufleet.planning.offers.filter import cheaper_variant, in_buying_order
from gpufleet.planning.offers.prices import rule_warnings
from gpufleet.planning.offers.reservations import clouds_that_may_have
from gpufleet.scheduler.matching import nominal_memory_mib
from pulumi_gpufleet.tables import align

Row = dict[str, Any]

# What each word of --group-by keeps of a row.
GROUPINGS = {
    "gpu": ("gpu", "gpu_memory_gb"),
    "count": ("gpu_count",),
    "backend": ("backend",),
    "region": ("backend", "region"),
}


class Sort(str, Enum):
    gpu = "gpu"
    machine = "machine"


def command(
    stack_file: Annotated[
        Path | None,
        typer.Argument(
            metavar="[STACK_FILE]", help="A Pulumi.<stack>.yaml, for its backends, catalog and `prices`."
        ),
    ] = None,
    gpu: Annotated[
        str | None, typer.Option(metavar="SPEC", help="As in a stack file: H100:8, 24GB.., A10G,L4.")
    ] = None,
    backend: Annotated[
        list[str] | None, typer.Option("--backend", "-b", metavar="NAME", help=f"Any of {', '.join(CLOUDS)}.")
    ] = None,
    region: Annotated[
        list[str] | None, typer.Option("--region", "-r", metavar="NAME", help="Only this region.")
    ] = None,
    spot: Annotated[
        bool | None, typer.Option("--spot/--on-demand", help="Only one kind. [default: both]")
    ] = None,
    max_price: Annotated[
        float | None, typer.Option(min=0, metavar="DOLLARS", help="For one machine and hour.")
    ] = None,
    reservation: Annotated[
        list[str] | None, typer.Option(metavar="ID", help="Only what it holds. Needs credentials.")
    ] = None,
    catalog: Annotated[
        Path | None, typer.Option(metavar="FOLDER", help="gpuhunt CSV files, in place of the published ones.")
    ] = None,
    group_by: Annotated[
        list[str] | None, typer.Option(metavar="KEYS", help="Any of gpu, count, backend and region.")
    ] = None,
    sort: Annotated[
        Sort | None,
        typer.Option(help="By the price of one GPU or one machine. [default: gpu, or machine with --json]"),
    ] = None,
    limit: Annotated[int, typer.Option(min=0, metavar="N", help="Rows in the table; 0 for all.")] = 50,
    as_json: Annotated[bool, typer.Option("--json", help="Print every row as JSON.")] = False,
) -> None:
    """List what the clouds sell, with the cheapest GPU first.

    With no stack file it shows list prices. It needs no credentials except for --reservation, and to show
    what is sold out. An option that takes names can be repeated, or given a list with commas. The exit
    status is 1 if nothing matches.

    Example: gpufleet offers --gpu H100:8 --on-demand --group-by gpu,backend
    """
    keys = _parse_choices("--group-by", group_by, GROUPINGS)
    regions = tuple(name.lower() for name in _split_commas(region)) or None
    reservations = _split_commas(reservation) or None
    backends = _parse_choices(
        "--backend", [canonical(name.lower()) for name in _split_commas(backend)], CLOUDS
    )
    if stack_file:
        accounts, stack_catalog = _read_stack_file(stack_file, backends)
        catalog = catalog or stack_catalog
    else:
        backends = backends or _backends_of(reservations or ())
        accounts = {name: Account(name) for name in backends or CLOUDS}
    policy: SpotPolicy = "auto" if spot is None else "spot" if spot else "on-demand"
    filters = Filters(regions=regions, spot_policy=policy, max_price=max_price, reservations=reservations)
    fleet = CloudFleet("offers", requirements=_parse_gpu(gpu), filters=filters)

    def cloud(name: str) -> Cloud:
        return with_retries(connect(accounts[name]), SYSTEM_CLOCK)

    clouds = {name: cloud(name) for name in accounts} if reservations else None
    if stack_file or backends:
        prices = load_catalog(accounts, catalog, regions={name: a.regions for name, a in accounts.items()})
    else:
        prices = load_any_catalog(list(accounts), catalog)
    found = find_offers(fleet, accounts, prices, clouds, SYSTEM_CLOCK.now())
    unused = (warning for account in accounts.values() for warning in rule_warnings(account, prices.offers))
    variant = cheaper_variant(found, fleet.requirements.gpu_names)
    for note in filter(None, (*prices.notes, *unused, *found.warnings, variant)):
        if found.offers or note not in found.explanation:
            typer.echo(f"warning: {note}", err=True)

    # Scripts take the first row of the JSON for the cheapest machine.
    by_gpu = sort is Sort.gpu if sort else not as_json
    in_order = in_buying_order(_ask_for_stock(found.offers, cloud), filters)
    offers = sorted(in_order, key=_by_gpu_price) if by_gpu else in_order
    rows = _group_rows(offers, keys, by_gpu) if keys else offers
    to_row: Callable[[Any], Row] = dict if keys else _row
    if as_json:
        print("[" + ",\n ".join(json.dumps(to_row(row)) for row in rows) + "]")
    elif rows:
        has_stock = any(offer.in_stock is not None for offer in offers)
        _print_table([_cells(to_row(row), has_stock) for row in rows[: limit or None]])
        if 0 < limit < len(rows):
            typer.echo(f"{limit} of {len(rows)} rows. Show all with --limit 0.", err=True)
    if not rows:
        raise GpufleetError(f"nothing matches. {found.explanation}")


def _read_stack_file(path: Path, backends: Sequence[str]) -> tuple[dict[str, Account], Path | None]:
    """Returns the stack's accounts, or those among `backends`, and its catalog."""
    from gpufleet.convert import desired_state_of
    from gpufleet.spec import load_stack_file

    spec = load_stack_file(path)
    accounts = {account.backend: account for account in desired_state_of(spec).accounts}
    if missing := [name for name in backends if name not in accounts]:
        raise typer.BadParameter(
            f"{path} has no {missing[0]} in gpufleet:backends. Add it, or leave out the stack file.",
            param_hint="--backend",
        )
    return {name: accounts[name] for name in backends or accounts}, spec.catalog


def _ask_for_stock(offers: Sequence[Offer], cloud: Callable[[str], Cloud]) -> list[Offer]:
    """Returns the offers with their stock, and says whose could not be learnt."""
    asked, errors = with_stock(offers, cloud)
    denied = sorted(name for name, error in errors.items() if isinstance(error, AccessDenied))
    if denied:
        typer.echo(f"With credentials that work, this also shows the stock of {', '.join(denied)}.", err=True)
    for name in sorted(errors.keys() - denied):
        typer.echo(f"warning: the stock of {name} is not shown: {errors[name]}", err=True)
    return asked


def _price_per_gpu(offer: Offer) -> float | None:
    return round(offer.price / len(offer.shape.gpus), 6) if offer.shape.gpus else None


def _by_gpu_price(offer: Offer) -> tuple[bool, bool, float]:
    """Returns a sort key that puts last the machines with no GPU, then what is sold out or can't be had."""
    price = _price_per_gpu(offer)
    return bool(offer.unavailable), offer.sold_out, math.inf if price is None else price


def _split_commas(values: Sequence[str] | None) -> tuple[str, ...]:
    """Returns each word once, from an option that may be repeated or given a list with commas."""
    words = (word.strip() for value in values or () for word in value.split(","))
    return tuple(dict.fromkeys(filter(None, words)))


def _parse_choices(option: str, values: Sequence[str] | None, choices: Collection[str]) -> tuple[str, ...]:
    """Returns an option's words in lower case. Raises if one is not among `choices`."""
    words = tuple(dict.fromkeys(word.lower() for word in _split_commas(values)))
    for word in words:
        if word not in choices:
            raise typer.BadParameter(f"{word!r} is not one of {', '.join(choices)}.", param_hint=option)
    return words


def _backends_of(reservations: Sequence[str]) -> tuple[str, ...]:
    """Returns the clouds that have these reservations. Raises where an id does not tell."""
    owners = [clouds_that_may_have(name) for name in reservations]
    if any(len(clouds) != 1 for clouds in owners):
        raise typer.BadParameter("add --backend, to say which cloud has it.", param_hint="--reservation")
    return tuple(dict.fromkeys(clouds[0] for clouds in owners))


def _parse_gpu(gpu: str | None) -> Requirements:
    """Returns the requirements that `--gpu` stands for, with no limit on CPUs or memory."""
    if gpu is None:
        return Requirements()
    from pydantic import ValidationError

    from gpufleet.convert import requirements_of
    from gpufleet.spec.diagnostics import diagnostics_of
    from gpufleet.spec.resources import GpuSpec, ResourcesSpec

    try:
        resources = ResourcesSpec.model_construct(gpu=GpuSpec.model_validate(gpu))
    except ValidationError as failure:
        raise typer.BadParameter(
            "; ".join(map(str, diagnostics_of(failure))), param_hint="--gpu"
        ) from failure
    for note in resources.gpu_warnings():
        typer.echo(f"warning: --gpu {note.text}", err=True)
    return replace(requirements_of(resources), cpus=Span(), memory_mib=Span())


def _row(offer: Offer) -> Row:
    """Returns an offer under the keys of `--json`."""
    gpus, reservation = offer.shape.gpus, offer.reservation
    return {
        "backend": offer.backend,
        "region": offer.region,
        "zones": offer.zones if capabilities(offer.backend).zones else None,
        "instance_type": offer.instance_type,
        "cpus": offer.shape.cpus,
        "arch": offer.shape.arch,
        "memory_gb": offer.shape.memory_mib / 1024,
        "gpu": gpus[0].name if gpus else None,
        "gpu_memory_gb": nominal_memory_mib(gpus[0].memory_mib) / 1024 if gpus else None,
        "gpu_count": len(gpus),
        "spot": offer.spot,
        "price": offer.price,
        "price_per_gpu": _price_per_gpu(offer),
        "list_price": offer.listed,
        "in_stock": offer.in_stock,
        **(
            {"reservation": reservation.id, "free": reservation.free, "total": reservation.total}
            if reservation
            else {}
        ),
    }


def _group_rows(offers: Sequence[Offer], keys: Sequence[str], by_gpu: bool) -> list[Row]:
    """Returns a row for each group of offers, cheapest first. With `by_gpu`, the offers are in that order."""
    fields = list(dict.fromkeys(field for key in keys for field in GROUPINGS[key]))
    groups: dict[tuple[Any, ...], list[Offer]] = {}
    for offer in offers:
        groups.setdefault(tuple(map(_row(offer).get, fields)), []).append(offer)
    rows = [{**dict(zip(fields, key, strict=True)), **_summarize(group)} for key, group in groups.items()]
    return (
        rows if by_gpu else sorted(rows, key=lambda row: (row["sold_out"] == row["offers"], row["min_price"]))
    )


def _summarize(offers: Sequence[Offer]) -> Row:
    """Returns the count, kinds and price ranges of a group of offers."""
    prices = [offer.price for offer in offers]
    per_gpu = [price for price in map(_price_per_gpu, offers) if price is not None]
    return {
        "offers": len(offers),
        "sold_out": sum(offer.sold_out for offer in offers),
        "kinds": sorted({"spot" if offer.spot else "on-demand" for offer in offers}),
        "min_price": min(prices),
        "max_price": max(prices),
        "min_price_per_gpu": min(per_gpu, default=None),
        "max_price_per_gpu": max(per_gpu, default=None),
    }


def _cells(row: Row, has_stock: bool) -> dict[str, str]:
    """Returns the cells by heading, for the fields that the row has."""
    prices = "price" if "price" in row else "min_price"
    cells: dict[str, tuple[str, Callable[[], object]]] = {
        "BACKEND": ("backend", lambda: row["backend"]),
        "REGION": ("region", lambda: row["region"]),
        "INSTANCE": ("instance_type", lambda: row["instance_type"]),
        "CPUS": ("cpus", lambda: row["cpus"]),
        "MEMORY": ("memory_gb", lambda: f"{row['memory_gb']:g}GB"),
        "GPU": ("gpu", lambda: row["gpu"] and f"{row['gpu']}:{row['gpu_memory_gb']:g}GB"),
        "COUNT": ("gpu_count", lambda: row["gpu_count"]),
        "SPOT": ("spot", lambda: "yes" if row["spot"] else "no"),
        "OFFERS": ("offers", lambda: row["offers"]),
        "KINDS": ("kinds", lambda: ",".join(row["kinds"])),
        "$/HOUR": (prices, lambda: _format_prices(row, "price")),
        "$/GPU-HOUR": (prices, lambda: _format_prices(row, "price_per_gpu")),
        "RESERVATION": ("reservation", lambda: row["reservation"]),
        "FREE": ("free", lambda: f"{row['free']}/{row['total']}"),
    }
    if has_stock:
        cells["STOCK"] = ("in_stock", lambda: {True: "yes", False: "sold out"}.get(row["in_stock"]))
        cells["SOLD OUT"] = ("sold_out", lambda: row["sold_out"])
    return {heading: str(cell() or "-") for heading, (field, cell) in cells.items() if field in row}


def _format_prices(row: Row, field: str) -> str:
    """Returns an offer's price, or a group's range as in `2.0000..10.0000`."""
    ends = (row.get(name) for name in (field, f"min_{field}", f"max_{field}"))
    return "..".join(dict.fromkeys(f"{price:.4f}" for price in ends if price is not None))


def _print_table(rows: Sequence[dict[str, str]]) -> None:
    heading, *body = align([list(rows[0]), *(list(row.values()) for row in rows)])
    typer.secho(heading, bold=True)
    typer.echo("\n".join(body))
