"""Static networks for `network: managed`. Each needs its cloud's Pulumi plugin."""

from collections.abc import Sequence

from gpufleet.errors import GpufleetError


def check_regions(backend: str, regions: Sequence[str], example: str) -> None:
    """Raises unless `regions` is a list with at least one region."""
    if isinstance(regions, str) or not regions:
        raise GpufleetError(
            f"backends.{backend}.regions is {regions!r}. A managed network needs a list, such as [{example}]."
        )
