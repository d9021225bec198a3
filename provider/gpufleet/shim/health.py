"""Checks whether the GPUs are fit for new jobs, and whether a fault is one GPU's own or the host's."""

from __future__ import annotations

import os
import re
import shutil
import sys
import time
from typing import Iterator, NamedTuple

from . import commands, gpu_indices, startup
from .folder import Folder, Json, load, save
from .inventory import CSV, TOOL_SECONDS, Inventory, gpus_of, remember, take, tool_index

HISTORY = 50
CHECK_SECONDS = 60

# Other codes are mostly errors of an application, and say nothing about the host.
_XIDS = {
    48: ("failure", "double-bit ECC error"),
    63: ("warning", "a row remap awaits a reset"),
    64: ("failure", "a row remap failed"),
    74: ("failure", "NVLink error"),
    79: ("failure", "fallen off the bus"),
    94: ("warning", "contained ECC error"),
    95: ("failure", "uncontained ECC error"),
    119: ("failure", "GSP timeout"),
    120: ("failure", "GSP error"),
}
_NVLINK_XID = 74  # a link has two ends, and may take the fabric with it
_START_CUDA = "import ctypes; print(ctypes.CDLL('libcuda.so.1').cuInit(0))"
_CUDA_TELLS_NO_FAULT = ("", "0", "34")  # no answer, success, and the toolkit's stub of the library


class Finding(NamedTuple):
    level: str
    reason: str
    card: int | None = None  # the index of the one whose own fault it is


def history_with_check(folder: Folder, inventory: Inventory, may_sudo: bool) -> list[Json]:
    """Checks health, and returns its changes so far. The last is the present state, and says since when."""
    # Failures sort first, and the host's before a card's.
    findings = sorted(
        set(_findings(inventory, may_sudo)), key=lambda f: (f.level, f.card is not None, f.reason)
    )
    if failure := startup.failure(folder):
        findings.insert(0, Finding("failure", failure))
    state: Json = {
        "level": findings[0].level if findings else "healthy",
        "reason": "; ".join(finding.reason for finding in findings[:4]),
    }
    failed = {finding.card for finding in findings if finding.level == "failure"}
    if failed and None not in failed:
        cards = [card for card in inventory.cards if card["index"] in failed]
        state["failed_gpus"] = sorted(gpu["index"] for card in cards for gpu in gpus_of(card))
    history: list[Json] = load(folder.health) or []
    if not history or history[-1] != {**state, "at": history[-1]["at"]}:
        history.append({**state, "at": time.time()})
    return history[-HISTORY:]


def check(folder: Folder) -> None:
    """Lists the GPUs and checks their health, and saves what has changed."""
    found = take(folder)
    remember(folder, found)
    record(folder, found, folder.require_settings()["service"] == "sudo")


def record(folder: Folder, inventory: Inventory, may_sudo: bool) -> None:
    """Checks health, and saves the history if it has changed."""
    history = history_with_check(folder, inventory, may_sudo)
    if history != load(folder.health):
        save(folder.health, history)


def has_failed(folder: Folder) -> bool:
    """Returns whether the last check found a failure of the whole host."""
    last = _last_check(folder)
    return last.get("level") == "failure" and not last.get("failed_gpus")


def failed_gpus(folder: Folder) -> set[int]:
    """Returns the GPUs in which the last check found failures of their own."""
    return set(_last_check(folder).get("failed_gpus", ()))


def _last_check(folder: Folder) -> Json:
    history: list[Json] = load(folder.health) or [{}]
    return history[-1]


def enable_dcgm_watches() -> None:
    if shutil.which("dcgmi"):
        commands.run(["dcgmi", "health", "-g", "0", "-s", "a"], TOOL_SECONDS)


def _of_card(level: str, card: Json, words: str) -> Finding:
    return Finding(level, f"GPU {gpu_indices.label(card['index'], card['vendor'])} {words}", card["index"])


def _findings(inventory: Inventory, may_sudo: bool) -> Iterator[Finding]:
    cards = [card for card in inventory.cards if card["vendor"] == "nvidia"]
    if inventory.error:
        yield Finding("failure", inventory.error)
    if inventory.warning:
        yield Finding("warning", inventory.warning)
    yield from (_of_card("failure", card, card["fault"]) for card in inventory.cards if card.get("fault"))
    if not cards:
        return
    kernel_log = commands.run(["dmesg"], TOOL_SECONDS)
    if not kernel_log.ok and may_sudo:
        kernel_log = commands.run(commands.as_root(["dmesg"]), TOOL_SECONDS)
    yield from parse_xids(kernel_log.text, cards)
    if inventory.error:
        return  # the other tools would hang on the same driver
    if inventory.warning or any(tool_index(card) is None for card in cards):
        yield from _cuda_failures(cards)
    for card in cards:
        if card.get("ecc_errors"):
            yield _of_card("failure", card, "has uncorrected ECC errors")
        if card.get("slices") == []:
            advice = "make some with `nvidia-smi mig -cgi PROFILE -C`, or turn MIG off"
            yield _of_card("failure", card, f"has MIG on and no slices: {advice}")
    if any(card.get("ecc_errors") is not None for card in cards):
        query = "--query-remapped-rows=gpu_uuid,remapped_rows.pending,remapped_rows.failure"
        yield from parse_remaps(commands.run(["nvidia-smi", query, CSV], TOOL_SECONDS).text, cards)
    if shutil.which("dcgmi"):
        yield from parse_dcgm(commands.run(["dcgmi", "health", "-g", "0", "-c"], TOOL_SECONDS).text, cards)


def _cuda_failures(cards: list[Json]) -> Iterator[Finding]:
    """Yields a failure of the host if CUDA no longer starts. One lost GPU often stops it for all."""
    sound = [card for card in cards if card["uuid"] and not card.get("fault") and card.get("slices") != []]
    for card in sound[:1]:
        env = {**os.environ, "CUDA_VISIBLE_DEVICES": gpus_of(card)[0]["uuid"]}
        status = commands.run([sys.executable, "-ISc", _START_CUDA], TOOL_SECONDS, env=env).text.strip()
        if status not in _CUDA_TELLS_NO_FAULT:
            yield Finding("failure", f"CUDA starts on no GPU since one was lost (error {status}): reboot")


def parse_xids(kernel_log: str, cards: list[Json]) -> Iterator[Finding]:
    by_address = {card["bus"][:-2]: card for card in cards if card["bus"]}
    for address, code in re.findall(
        r"NVRM: Xid \((?:PCI:)?([0-9a-fA-F:]+)[.0-9]*\): ([0-9]{1,4})\b", kernel_log
    ):
        if int(code) in _XIDS:
            level, meaning = _XIDS[int(code)]
            words = f"logged Xid {code} ({meaning})"
            if card := by_address.get(address.lower()):
                finding = _of_card(level, card, words)
                yield finding._replace(card=None) if int(code) == _NVLINK_XID else finding
            elif not by_address:  # otherwise the host is a container, and was not given that GPU
                yield Finding(level, f"{address} {words}")


def parse_remaps(text: str, cards: list[Json]) -> Iterator[Finding]:
    by_uuid = {card["uuid"]: card for card in cards}
    for line in text.splitlines():
        cells = [cell.strip() for cell in line.split(",")]
        if len(cells) == 3 and cells[0] in by_uuid:
            if cells[2] in ("1", "Yes"):
                yield _of_card(
                    "failure", by_uuid[cells[0]], "failed to remap a memory row and needs replacing"
                )
            elif cells[1] in ("1", "Yes"):
                yield _of_card("warning", by_uuid[cells[0]], "needs a reset to remap a memory row")


def parse_dcgm(text: str, cards: list[Json]) -> Iterator[Finding]:
    """Yields DCGM's incidents. The details hold counts that change with every check, and are left out."""
    verdict = re.search(r"Overall Health\W+(Warning|Failure)", text)
    if not verdict:
        return
    # Once the tool has renumbered its GPUs, nothing tells which numbers DCGM goes by.
    is_in_order = all(tool_index(card) in (None, card["index"]) for card in cards)
    by_id = {card["index"]: card for card in cards if is_in_order}
    findings, section, card = [], "", None
    for line in text.splitlines():
        if heading := re.match(r"\| ([A-Za-z_]+)", line):
            section, card = heading[1], None
        if entity := re.match(r"\| (?:->|GPU ID:) ([0-9]{1,3}) ", line):
            card = by_id.get(int(entity[1])) if section == "GPU" else None
        if incident := re.search(r"([A-Za-z]+(?= system)|Driver)(?: system)?\W+(Warning|Failure)", line):
            system, level = incident[1], incident[2].lower()
            if card and not system.upper().startswith(("NVLINK", "NVSWITCH", "DRIVER")):
                findings.append(_of_card(level, card, f"has a DCGM {level} in: {system}"))
            else:
                findings.append(Finding(level, f"DCGM reports a {level} in: {system}"))
    yield from findings
    if all(finding.level != verdict[1].lower() for finding in findings):
        yield Finding(verdict[1].lower(), f"DCGM reports a {verdict[1].lower()}")
