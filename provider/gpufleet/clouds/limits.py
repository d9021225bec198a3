"""Asks the clouds how much room there is for the nodes that a plan would buy."""

from collections.abc import Mapping, Sequence

from gpufleet.clouds.errors import CloudError
from gpufleet.clouds.protocol import Cloud
from gpufleet.model.cloud import Limit
from gpufleet.model.nodes import Node
from gpufleet.parallel import in_parallel
from gpufleet.planning.capacity.limits import Place, place_of


def read_limits(planned: Sequence[Node], clouds: Mapping[str, Cloud]) -> dict[Place, list[Limit]]:
    """Returns the limits of each place where a launch is tried first. A cloud that won't tell has none."""

    def ask(place: Place) -> list[Limit]:
        try:
            return clouds[place[0].backend].limits(*place)
        except CloudError:
            return []

    places = list(dict.fromkeys(map(place_of, planned)))
    return dict(zip(places, in_parallel(ask, places), strict=True))
