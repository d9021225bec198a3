"""Facts that follow from an instance type's name.

Asking AWS would take a slow call for every hundred types.
"""

import re

# The codes of the vCPU quotas, on demand and spot, by the letters that a type starts with.
_STANDARD = ("L-1216C47A", "L-34B43A08")
_QUOTAS = {
    "p": ("L-417A185B", "L-7212CCBC"),
    "g": ("L-DB2E81BA", "L-3819A6DF"),
    "gr": ("L-DB2E81BA", "L-3819A6DF"),
    **dict.fromkeys("acdhimrtz", _STANDARD),
}
_XEN = re.compile(r"(t[12]|m[1-4]|c[134]|r[34]|x1e?|i[23]|d2|h1|f1|g[23]s?|p[23])\.(?!metal)")
_NO_CLUSTER = re.compile(r"t\d|mac1\.|\w+-flex\.")


def quota_code(instance_type: str, spot: bool) -> str | None:
    """Returns the code of the type's vCPU quota, or None where we don't know it."""
    codes = _QUOTAS.get(re.split(r"[^a-z]", instance_type)[0])
    return codes[spot] if codes else None


def clusterable(instance_type: str) -> bool:
    """Returns whether the type can join a cluster placement group."""
    return not _NO_CLUSTER.match(instance_type)


def shows_volume_serials(instance_type: str) -> bool:
    """Returns whether the guest sees its disks' serial numbers.

    A Xen guest sees only a kernel name, by which we won't pick a disk to format.
    """
    return not _XEN.match(instance_type)


def first_efa_card(instance_type: str) -> int:
    """Returns the index of the first network card that takes an EFA interface."""
    return 1 if instance_type.startswith("p6-b300.") else 0


def card_has_address(instance_type: str, card: int) -> bool:
    """Returns whether the network card carries IP as well as EFA.

    On a p5, four cards share their IP bandwidth, so one in four carries IP.
    """
    return card == 0 or (instance_type == "p5.48xlarge" and card % 4 == 0)
