"""SSH keys as text: private ones as people save them, and public ones as "TYPE BASE64"."""

import base64
import hashlib
import re
import textwrap
from functools import lru_cache

from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec, ed25519, rsa

from gpufleet.errors import GpufleetError

PrivateKey = rsa.RSAPrivateKey | ec.EllipticCurvePrivateKey | ed25519.Ed25519PrivateKey

_ARMOR = re.compile(r"-----BEGIN ([A-Z ]*PRIVATE KEY)-----(.*?)-----END \1-----", re.DOTALL)
_PUBLIC = re.compile(r"(?<!\S)((?:ssh|ecdsa|sk)-\S+)\s+(AAAA[A-Za-z0-9+/]+=*)")
_OPENSSH_MAGIC = b"openssh-key-v1\0"


class UnusableKey(GpufleetError):
    """A key that cannot be used. Its message goes on from the key's name: "... is a public key"."""


class LockedKey(UnusableKey):
    """A key that only an agent can sign for. `public` is its public key, where the text shows that."""

    def __init__(self, message: str, public: str | None = None) -> None:
        super().__init__(message)
        self.public = public


def new_private_key() -> str:
    """Returns a new RSA key in OpenSSH's format. RSA is the one kind that every cloud takes."""
    return openssh_text(rsa.generate_private_key(public_exponent=65537, key_size=3072))


def openssh_text(key: PrivateKey) -> str:
    form = serialization.PrivateFormat.OpenSSH
    return key.private_bytes(serialization.Encoding.PEM, form, serialization.NoEncryption()).decode()


def file_text(key: str) -> str:
    """Returns a keyring's key as ssh can read it, which it can't for every key in PEM form.

    Given a public key, ssh asks the agent.
    """
    return find_public_key(key) or openssh_text(load_private_key(key))


def public_key(private: str) -> str:
    key = load_private_key(private).public_key()
    return key.public_bytes(serialization.Encoding.OpenSSH, serialization.PublicFormat.OpenSSH).decode()


def find_public_key(text: str) -> str | None:
    """Returns the key in a .pub or known_hosts line, or None."""
    match = _PUBLIC.search(text)
    return f"{match[1]} {match[2]}" if match and len(match[2]) % 4 == 0 else None


def public_text(blob: bytes) -> str:
    """Returns as text a public key that is in SSH's wire format."""
    return f"{_read_fields(blob, 1)[0].decode()} {base64.b64encode(blob).decode()}"


def fingerprint(public: str) -> str:
    """Returns the key's fingerprint, as `ssh-keygen -l` prints it."""
    digest = hashlib.sha256(base64.b64decode(public.split()[1])).digest()
    return "SHA256:" + base64.b64encode(digest).decode().rstrip("=")


def normalize_private_key(text: str) -> str:
    """Returns the same text for a key whatever an editor or a CI secret did to its line breaks."""
    match = _ARMOR.search(text)
    if not match:
        if (public := find_public_key(text)) or "PUBLIC KEY-----" in text:
            raise LockedKey(
                "is a public key. Give the private one, usually the same name without .pub", public
            )
        if "PuTTY-User-Key-File" in text:
            raise UnusableKey("is a PuTTY key. Convert it with `puttygen KEY -O private-openssh -o NEW`")
        raise UnusableKey("is not a whole private key, from its -----BEGIN line to its -----END line")
    label, body = match.groups()
    if label.startswith("ENCRYPTED") or "Proc-Type:" in body:
        raise _needs_passphrase(None)
    lines = textwrap.wrap(re.sub(r"\s|\\[rn]", "", body), 64)
    return "\n".join([f"-----BEGIN {label}-----", *lines, f"-----END {label}-----", ""])


@lru_cache(maxsize=256)
def load_private_key(text: str) -> PrivateKey:
    """Parses a private key. Raises UnusableKey."""
    text = normalize_private_key(text)
    try:
        # Checking an RSA key's primes takes longer than a whole login, and these keys are the user's own.
        if text.startswith("-----BEGIN OPENSSH"):
            _refuse_locked(text)
            key: object = serialization.load_ssh_private_key(
                text.encode(), None, unsafe_skip_rsa_key_validation=True
            )
        else:
            key = serialization.load_pem_private_key(text.encode(), None, unsafe_skip_rsa_key_validation=True)
    except ValueError:
        raise UnusableKey("is a damaged private key. Copy it again from the original") from None
    except UnsupportedAlgorithm:
        key = None
    if not isinstance(key, PrivateKey):
        raise UnusableKey("is not an RSA, ECDSA or Ed25519 key. Make one with `ssh-keygen -t ed25519`")
    return key


def _refuse_locked(text: str) -> None:
    """Raises LockedKey for an OpenSSH key that needs a passphrase or a hardware token.

    The format starts with the cipher, two KDF fields, a count and the public key, all in clear.
    """
    data = base64.b64decode("".join(text.splitlines()[1:-1])).removeprefix(_OPENSSH_MAGIC)
    header = _read_fields(data, 3)
    public = public_text(_read_fields(data[sum(4 + len(field) for field in header) + 4 :], 1)[0])
    if header[0] != b"none":
        raise _needs_passphrase(public)
    if public.startswith("sk-"):
        raise LockedKey("needs its hardware token. Add it to your agent with `ssh-add`", public)


def _needs_passphrase(public: str | None) -> LockedKey:
    return LockedKey(
        "needs a passphrase. Add it to your agent with `ssh-add`, or use a key that has none", public
    )


def _read_fields(data: bytes, count: int) -> list[bytes]:
    """Returns the first `count` length-prefixed fields of the data."""
    fields = []
    for _ in range(count):
        end = 4 + int.from_bytes(data[:4], "big")
        if end > len(data):
            raise ValueError("the key is cut short")
        fields.append(data[4:end])
        data = data[end:]
    return fields
