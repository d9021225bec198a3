"""How the configuration says to reach a host, before ssh config aliases and key files are looked up."""

from dataclasses import dataclass, field
from pathlib import Path


@dataclass(frozen=True)
class Login:
    where: str  # the key path, for errors
    hostname: str
    user: str | None = None
    port: int | None = None
    identity_file: Path | None = None  # absolute
    ssh_key: str | None = field(default=None, repr=False)  # key material, with secrets substituted
    host_key: str | None = None  # "TYPE BASE64"
    jump: "Login | None" = None
