"""Parses and checks `ssh_cidrs`, `kms_key` and `startup_script`."""

import ipaddress
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Annotated, Any

from gpufleet.model.capabilities import KmsKeyRule
from gpufleet.spec import parsers
from gpufleet.spec.diagnostics import ANY_REGION, Diagnostic, DiagnosticsError, format_value
from gpufleet.spec.parsers import form
from gpufleet.spec.unknown import UNKNOWN, is_unknown
from gpufleet.spec.variables import references

MAX_CIDRS = 50  # an AWS security group takes 60 rules
MAX_SCRIPT_BYTES = 15_000  # AWS takes 16 KB of user data


def kms_key_diagnostics(
    keys: Mapping[str, str], regions: Sequence[str] | None, rule: KmsKeyRule
) -> Iterator[Diagnostic]:
    """Yields a diagnostic for each malformed key, and for each region that no key serves.

    A disk in such a region would get the cloud's own key, which is what the rule forbids.
    """
    for where, name in sorted(keys.items()):
        path = "kms_key" if where == ANY_REGION else f"kms_key.{where}"
        if not (found := re.fullmatch(rule.pattern, name)):
            if not is_unknown(name):
                yield Diagnostic(path, f"{format_value(name)} is not a key. Write {rule.example}.")
        elif home := found.groupdict().get("region"):
            served = (
                [where] if where != ANY_REGION else [r for r in regions or ["other regions"] if r not in keys]
            )
            if others := [region for region in served if region != home]:
                advice = f"Set regions: [{home}], or write a map of region to key."
                yield Diagnostic(path, f"is a key of {home}, and can't serve {', '.join(others)}. {advice}")
    if ANY_REGION not in keys and (bare := [r for r in regions or ["other regions"] if r not in keys]):
        yield Diagnostic("kms_key", f"has no key for {', '.join(bare)}. Give regions, and a key for each.")


def _cidr(value: Any) -> str:
    if is_unknown(word := parsers.text(value).strip()):
        return UNKNOWN
    try:
        interface = ipaddress.ip_interface(word)
    except ValueError:
        one_each = ", and several as [a, b]" * any(sign in word for sign in ", ")
        raise ValueError(f"is not an address range. Write one such as 203.0.113.0/24{one_each}.") from None
    if interface.ip != interface.network.network_address:
        alone = ipaddress.ip_network(interface.ip)
        raise ValueError(f"does not start its range. Write {interface.network}, or {alone} for one address.")
    return str(interface.network)


def _cidrs(value: Any) -> tuple[str, ...]:
    """Parses one range or a list. Their order and spelling make no difference to the result."""
    if not isinstance(value, list | tuple):
        return (_cidr(value),)
    if not 0 < len(value) <= MAX_CIDRS:
        text = (
            f"has {len(value)} ranges. List 1 to {MAX_CIDRS}, with the one that you deploy from among them."
        )
        raise DiagnosticsError([Diagnostic("", text)])
    ranges, diagnostics = set(), []
    for index, item in enumerate(value):
        try:
            ranges.add(_cidr(item))
        except ValueError as error:
            diagnostics.append(Diagnostic(f"[{index}]", f"{format_value(item)} {error}"))
    if diagnostics:
        raise DiagnosticsError(diagnostics)
    return tuple(sorted(ranges))


def _startup_script(value: Any) -> str:
    """Parses a script, or a list of its lines, so that no way of saving the file makes nodes outdated."""
    if isinstance(value, bool):
        raise ValueError('is not a script. Write its commands, or "" for none.')
    lines = map(parsers.text, value if isinstance(value, list | tuple) else [value])
    script = "\n".join(lines).replace("\r\n", "\n").strip()
    if script.startswith("#cloud-config"):
        text = "is a cloud-config file, and gpufleet runs only scripts. Write its steps as commands."
    elif next(references(script), None):
        text = "takes no ${{ }} references. Have it fetch any secret with the node's identity."
    elif (size := len(script.encode(errors="replace"))) > MAX_SCRIPT_BYTES:
        text = f"has {size:,} bytes, and may have {MAX_SCRIPT_BYTES:,}. Have it download the rest."
    else:
        return script
    raise DiagnosticsError([Diagnostic("", text)])


_ONE_OR_MANY = {"type": ["string", "array"], "items": {"type": ["string", "object"]}}
Cidrs = Annotated[tuple[str, ...], form(_cidrs, _ONE_OR_MANY)]
StartupScript = Annotated[str, form(_startup_script, _ONE_OR_MANY)]
