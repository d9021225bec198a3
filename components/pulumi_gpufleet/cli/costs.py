"""`gpufleet costs` shows what the stack's machines have cost, and which jobs that was for."""

import json
from collections.abc import Collection
from enum import Enum
from typing import Annotated, Any

import typer

from gpufleet.views.spending import Amount, Spending, in_hundredths, mean_utilization, spending
from pulumi_gpufleet.cli.support import destinations, terminal
from pulumi_gpufleet.cli.support.options import AsJson, ProjectFolder, StackName, parse_duration

_NEARLY_ALL = 0.95  # of a row's GPU-hours, since a run that ends before its first sample has no reading


class By(str, Enum):
    job = "job"
    fleet = "fleet"
    tag = "tag"


def command(
    since: Annotated[
        str | None, typer.Option(metavar="DURATION", help="Only the last stretch of time, such as 12h or 7d.")
    ] = None,
    by: Annotated[By, typer.Option(help="What each row is.")] = By.job,
    as_json: AsJson = False,
    stack: StackName = None,
    cwd: ProjectFolder = None,
) -> None:
    """Show the dollars, GPU-hours and mean GPU utilisation of each job, with idle time as a row of its own.

    It goes by each node's price at the time, and leaves out disks and traffic. A matrix is one row.

    Example: gpufleet costs --since 7d --by fleet
    """
    from gpufleet.resources.support.session import Session
    from pulumi_gpufleet.cli.support.usage import gather_usage

    seconds = None if since is None else parse_duration(since, "--since")
    deployed, session = destinations.load_deployed(stack, cwd), Session()
    start = 0.0 if seconds is None else session.clock.now() - seconds
    usage = gather_usage(deployed, destinations.probe_all(deployed), session, start)
    spent = spending(usage.machines, usage.uses, by.value, start, session.clock.now())
    for warning in usage.warnings:
        terminal.warn(warning)
    if as_json:
        print(json.dumps(cost_report(spent)))
    else:
        terminal.echo(cost_table(spent, by.value.upper()))


def cost_table(spent: Spending, heading: str) -> list[str]:
    """Returns the lines of the table, and of the total below it."""
    report = cost_report(spent)
    named = [(row["name"], row, _utilization_cell(spent.rows[row["name"]])) for row in report["rows"]]
    rows = [
        (name, f"${row['dollars']:,.2f}", f"{row['gpu_hours']:,.2f}", utilization)
        for name, row, utilization in (*named, ("(idle)", report["idle"], "-"))
    ]
    total = report["total"]
    summary = f"Total: ${total['dollars']:,.2f}, {total['gpu_hours']:,.2f} GPU-hours."
    if total["mean_utilization"] is not None:
        summary += f" Jobs used their GPUs at {total['mean_utilization']:.0f}%."
    return [*terminal.table((heading, "COST", "GPU-HOURS", "GPU-UTIL"), rows), summary]


def _utilization_cell(amount: Amount) -> str:
    mean = mean_utilization([amount])
    if mean is None:
        return "unknown" if amount.gpu_hours else "-"
    covered = amount.sampled_gpu_hours / amount.gpu_hours
    return f"{mean:.0f}%" + (
        f" in {amount.sampled_gpu_hours:,.2f} GPU-hours" if covered < _NEARLY_ALL else ""
    )


def cost_report(spent: Spending) -> dict[str, Any]:
    """Returns the rows, dearest first, with the idle time and the total. They add up to the cent."""
    names = sorted(
        spent.rows, key=lambda name: (-spent.rows[name].dollars, -spent.rows[name].gpu_hours, name)
    )
    amounts = [*(spent.rows[name] for name in names), spent.idle]
    cents, hours = in_hundredths([a.dollars for a in amounts]), in_hundredths([a.gpu_hours for a in amounts])
    *rows, idle, total = (
        {"dollars": dollars / 100, "gpu_hours": gpu_hours / 100}
        for dollars, gpu_hours in zip([*cents, sum(cents)], [*hours, sum(hours)], strict=True)
    )
    return {
        "rows": [
            {"name": n, **row, **_utilization([spent.rows[n]])} for n, row in zip(names, rows, strict=True)
        ],
        "idle": idle,
        "total": total | _utilization(spent.rows.values()),
    }


def _utilization(amounts: Collection[Amount]) -> dict[str, float | None]:
    mean = mean_utilization(amounts)
    return {
        "mean_utilization": None if mean is None else round(mean, 1),
        "sampled_gpu_hours": round(sum(amount.sampled_gpu_hours for amount in amounts), 2),
    }
