"""What the program has declared in this run of the provider.

A delete is not told why it comes. `--replace` makes a resource again, which for ours means adopting the same
thing, and then deletes the old record. Every `up` checks what it declares before it deletes anything, and
`destroy` checks nothing, so this tells the three apart.
"""

from collections.abc import Hashable

_declared: set[tuple[Hashable, ...]] = set()


def declare(*thing: Hashable) -> None:
    _declared.add(thing)


def is_declared(*thing: Hashable) -> bool:
    return thing in _declared
