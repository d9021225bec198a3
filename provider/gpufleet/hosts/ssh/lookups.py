"""Looks up many hosts in ssh's configuration, with one `ssh -G` for all that it can't tell apart."""

import os
import re
from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from pathlib import Path

from gpufleet.hosts.ssh.known_hosts import fits
from gpufleet.hosts.ssh.read_config import Settings, files_read, look_up

_OCTET = r"(?:25[0-5]|2[0-4]\d|1?[1-9]?\d|10\d)"
# ssh rewrites other names, as it does `GPU1` and `10.1`.
_TAKEN_AS_WRITTEN = re.compile(rf"[a-z][a-z0-9_.-]*|{_OCTET}(?:\.{_OCTET}){{3}}")
_LINE = re.compile(r'\s*"?(\w+)"?[\s=]+(.*)')


class Lookups:
    """The answers that ssh has given. Each costs a process, which a large fleet would feel."""

    def __init__(self) -> None:
        self._answers: dict[Hashable, Settings] = {}
        self._first: dict[str | None, Settings] = {}
        self._patterns: dict[str | None, _Patterns] = {}

    def settings(self, name: str, user: str | None, port: int | None, config: str | None) -> Settings:
        """Returns what `look_up` would."""
        if config == os.devnull:
            return look_up(name, user, port, config)
        question = (name, user, port, config)
        if question not in self._answers:
            self._answers[question] = self._find(*question)
        return self._answers[question]

    def _find(self, name: str, user: str | None, port: int | None, config: str | None) -> Settings:
        if config not in self._first:  # a single host has nobody to share with
            return self._first.setdefault(config, look_up(name, user, port, config))
        if config not in self._patterns:
            self._patterns[config] = _Patterns.read(files_read(self._first[config].name, config))
        if (fitting := self._patterns[config].fitting(name)) is None:
            return look_up(name, user, port, config)
        question = (fitting, user, port, config)
        if question not in self._answers:
            self._answers[question] = look_up(name, user, port, config)
        return Settings(name, {**self._answers[question].options, "host": [name], "hostname": [name]})


@dataclass(frozen=True)
class _Patterns:
    """The patterns of a configuration's `Host` lines. Under those in `by_name`, the name itself may count."""

    names: frozenset[str]
    wild: frozenset[str]
    by_name: frozenset[str]

    @classmethod
    def read(cls, files: Iterable[Path]) -> "_Patterns":
        every, by_name = {"*"}, set[str]()
        try:
            texts = [file.read_text(errors="replace") for file in files]
        except OSError:
            texts = []
        for text in texts:
            block = {"*"}
            for line in filter(None, map(_LINE.match, text.split("\n"))):
                option, value = line[1].lower(), line[2].strip()
                if option == "host" and not re.search(r"[\"'\\]", value):
                    every |= (block := {pattern.removeprefix("!") for pattern in value.split()})
                elif option in ("host", "match"):
                    block = {"*"}
                    if option == "host" or not {*value.lower().split()} <= {"all", "final"}:
                        by_name |= block
                elif option in ("hostname", "canonicalizehostname") or _has_token(option, value):
                    by_name |= block
        wild = frozenset(pattern for pattern in every if "*" in pattern or "?" in pattern)
        return cls(frozenset(every - wild), wild, frozenset(by_name if texts else "*"))

    def fitting(self, name: str) -> frozenset[str] | None:
        """Returns the patterns that a name fits, or None if they alone don't settle its options."""
        found = frozenset(pattern for pattern in self.wild if fits(pattern, name)) | ({name} & self.names)
        return found if _TAKEN_AS_WRITTEN.fullmatch(name) and not found & self.by_name else None


def _has_token(option: str, value: str) -> bool:
    """Returns whether `ssh -G` may put the name into this value. It prints a ProxyCommand as written."""
    return "%" in value and option != "proxycommand"
