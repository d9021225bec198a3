"""Reads from ssh's log how far a login came. Its exit status is 255 whatever went wrong."""

import re
from dataclasses import dataclass
from pathlib import Path

_SHOWN = re.compile(r"^debug1: Server host (?:key|certificate): \S+ (SHA256:[\w+/]+)", re.MULTILINE)
_ALGORITHM = re.compile(r"^debug1: kex: host key algorithm: (\S+)", re.MULTILINE)
_REFUSED = re.compile(r"Permission denied \(.*\)|Too many authentication failures")
_MOST_CHARACTERS = 300


@dataclass(frozen=True)
class SshLog:
    """What one ssh has logged, at any level."""

    text: str

    @classmethod
    def read(cls, path: Path) -> "SshLog":
        try:
            return cls(path.read_text(errors="replace"))
        except FileNotFoundError:
            return cls("")

    @property
    def shown_fingerprint(self) -> str | None:
        found = _SHOWN.search(self.text)
        return found[1] if found else None

    @property
    def key_algorithm(self) -> str | None:
        """Returns the algorithm of the host's key, as it is called without a certificate."""
        found = _ALGORITHM.search(self.text)
        return found[1].replace("-cert-v01@openssh.com", "") if found else None

    @property
    def distrusted(self) -> bool:
        return "Host key verification failed" in self.text or "revoked by file" in self.text

    @property
    def verified(self) -> bool:
        """Returns whether ssh took the host's key, and went on to log in."""
        return "debug1: SSH2_MSG_NEWKEYS received" in self.text

    @property
    def refusal(self) -> str | None:
        found = _REFUSED.search(self.text)
        return found[0] if found else None

    @property
    def no_algorithm(self) -> bool:
        return "Unable to negotiate with" in self.text

    @property
    def forwarding_forbidden(self) -> bool:
        return "administratively prohibited" in self.text.rpartition("open failed:")[2].partition("\n")[0]

    @property
    def last_words(self) -> str:
        """Returns the last two messages that are not for debugging, on one line."""
        lines = [
            line.strip() for line in self.text.splitlines() if not line.startswith(("debug", "OpenSSH_"))
        ]
        words = "; ".join(line.rstrip(".") for line in list(filter(None, lines))[-2:])
        return "".join(filter(str.isprintable, words))[:_MOST_CHARACTERS]
