"""The model of a backend's `prices`: what the account really pays."""

import re
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Annotated, Any

from gpufleet.model.offers import PriceRule
from gpufleet.spec import parsers
from gpufleet.spec.base import Section, key
from gpufleet.spec.diagnostics import Diagnostic
from gpufleet.spec.parsers import INSTANCE_TYPE, MANY, NUMERIC, OR_ONE, Flag, Ids, form, pattern_parser

_InstanceType = Annotated[str, form(pattern_parser(*INSTANCE_TYPE, may_be_unknown=True), NUMERIC)]


def _discount(value: Any) -> float:
    found = re.fullmatch(r"([0-9]{1,3}(?:\.[0-9]+)?)\s*%", parsers.text(value).strip())
    if not found or float(found[1]) > 100:
        raise ValueError("is not a discount. Write 0% to 100% with the sign, such as 25%.")
    return float(found[1]) / 100


class PriceRuleSpec(Section):
    """One entry of `prices`."""

    instance_types: Annotated[tuple[_InstanceType, ...], OR_ONE, MANY] | None = key(
        "The instance types that it is for.", written="any"
    )
    regions: Ids | None = key("The regions that it is for.", written="any")
    spot: Flag | None = key(
        "Whether it is for spot machines or for the others.",
        written="both for a `discount`, false for a `price`",
    )
    reservation: Ids | None = key("The reservations that it is for.", written="any, or none")
    price: Annotated[float, form(partial(parsers.price, allow_zero=True), parsers.NUMERIC)] | None = key(
        "What one machine costs, in dollars an hour."
    )
    discount: Annotated[float, form(_discount, {"type": "string"})] | None = key(
        "What is taken off the list price, such as `25%`."
    )

    @property
    def rule(self) -> PriceRule:
        # A price that was agreed for a type would otherwise hide what its spot machines cost.
        spot = False if self.spot is None and (self.price is not None or self.reservation) else self.spot
        return PriceRule(
            self.instance_types, self.regions, spot, self.reservation, self.price, self.discount or 0.0
        )

    def diagnostics(self, written: Mapping[str, Any]) -> Iterator[Diagnostic]:
        if ("price" in written) == ("discount" in written):
            yield Diagnostic("", "needs either price or discount. Write one of the two.")
        for name in ("instance_types", "regions", "reservation"):
            if getattr(self, name) == ():
                yield Diagnostic(
                    name, "is an empty list, which matches nothing. Name one, or remove the key."
                )
        if self.reservation and self.spot:
            yield Diagnostic("spot", "true cannot be used with a reservation. Remove one of the two.")
