"""Says which default image drives which GPU, by the table in each cloud's folder."""

from collections.abc import Callable
from functools import cache
from importlib import import_module

from gpufleet.model.backends import CLOUDS, capabilities
from gpufleet.model.offers import Offer
from gpufleet.scheduler.matching import Mismatch

_Table = Callable[[Offer], str | Mismatch]


def default_image(offer: Offer) -> str | Mismatch:
    """Returns the name of the default image that can drive the offer's GPUs, or why there is none.

    It is "" on a cloud with no table, which picks the image at the launch.
    """
    return _table(offer.backend)(offer) if capabilities(offer.backend).default_images else ""


@cache
def _table(backend: str) -> _Table:
    table: _Table = import_module(f"{CLOUDS[backend]}.default_images").default_image
    return table
