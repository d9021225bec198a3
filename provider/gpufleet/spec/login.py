"""The record that the configuration gives for reaching a host."""

from dataclasses import dataclass, field
from pathlib import Path


@dataclass(frozen=True)
class Login:
    """A host and its credentials as written, before ssh config aliases and key files are looked up."""

    where: str  # the key path, for errors
    hostname: str
    user: str | None = None
    port: int | None = None
    identity_file: Path | None = None  # absolute
    ssh_key: str | None = field(default=None, repr=False)  # key material, with secrets substituted
    host_key: str | None = None  # "TYPE BASE64"
    jump: "Login | None" = None
