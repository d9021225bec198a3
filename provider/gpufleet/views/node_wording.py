"""Puts into words what keeps new jobs off a node that answers, or off some of its GPUs."""

from collections.abc import Collection, Iterable, Iterator

from gpufleet.model import gpu_labels
from gpufleet.model.nodes import Node
from gpufleet.model.placement import UsedShare
from gpufleet.text import format_time


def format_gpus(indices: Iterable[int], node: Node) -> str:
    """Returns some of the node's GPUs, as in `0-3`, or `0.2` for a MIG slice."""
    return gpu_labels.format_gpus(indices, node.facts.shape.gpus if node.facts else ())


def name_gpus(indices: Collection[int], node: Node) -> str:
    """Returns some of the node's GPUs, as in `GPU 3` or `GPUs 0-3`."""
    return f"GPU{'s' * (len(indices) > 1)} {format_gpus(indices, node)}"


def gpus_held(held: Iterable[UsedShare], kind: str) -> list[int]:
    """Returns the GPUs that the shares of one kind hold."""
    return sorted({gpu for used in held if used.kind == kind for gpu in used.share.gpus})


def drain_restrictions(node: Node) -> Iterator[str]:
    """Yields who has drained the node, and when."""
    if drain := node.drain:
        hint = ", as another user of its machine (`gpufleet drain NODE --undo` says how that ends)"
        yield f"drained by {drain.by or 'somebody'} since {format_time(drain.at)}{hint * bool(drain.notice)}"


def restrictions_of(node: Node, held: Iterable[UsedShare]) -> Iterator[str]:
    """Yields all that keeps new jobs off the node or its GPUs. Failed ones come last, before their cause."""
    yield from drain_restrictions(node)
    yield from outside_restrictions(node, held)
    if failed := node.failed_gpus:
        yield f"no job gets {name_gpus(failed, node)}, which failed"


def outside_restrictions(node: Node, held: Iterable[UsedShare]) -> Iterator[str]:
    """Yields which GPUs outside processes hold. It is stored, so it has none of their readings."""
    if gpus := gpus_held(held, "outside"):
        yield f"no job gets {name_gpus(gpus, node)}, which outside processes hold"
