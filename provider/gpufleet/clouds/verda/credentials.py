"""Finds Verda's credentials where its own command keeps them."""

import configparser
import os
from dataclasses import dataclass, field
from pathlib import Path

import yaml

from gpufleet.clouds.errors import AccessDenied

DEFAULT_URL = "https://api.verda.com/v1"
_FIX = "Set VERDA_CLIENT_ID and VERDA_CLIENT_SECRET, or run `verda auth login`."


@dataclass(frozen=True)
class Credentials:
    """An OAuth client of one project, and the API that it is for."""

    client_id: str
    secret: str = field(repr=False)
    url: str
    source: str  # where they were found, for messages


def find_credentials() -> Credentials:
    """Returns the credentials of the variables, or else those of the active profile."""
    for prefix in ("VERDA", "DATACRUNCH"):
        names = f"{prefix}_CLIENT_ID", f"{prefix}_CLIENT_SECRET"
        client_id, secret = map(_variable, names)
        if client_id and secret:
            url = _variable("VERDA_BASE_URL") or _variable(f"{prefix}_BASE_URL") or DEFAULT_URL
            return Credentials(client_id, secret, url, " and ".join(names))
        if client_id or secret:  # a profile may be of another project than the one that was meant
            given, missing = names if client_id else names[::-1]
            raise AccessDenied(f"verda has {given} but no {missing}. Set both, or neither.")
    return _from_profile(Path(_variable("VERDA_HOME") or "~/.verda").expanduser())


def _from_profile(folder: Path) -> Credentials:
    path = Path(_variable("VERDA_SHARED_CREDENTIALS_FILE") or folder / "credentials").expanduser()
    if (text := _read(path)) is None:
        raise AccessDenied(f"verda has no credentials, since {path} does not exist. {_FIX}")
    profiles = configparser.ConfigParser(interpolation=None, strict=False, inline_comment_prefixes=("#", ";"))
    try:
        profiles.read_string("\n".join(line.strip() for line in text.splitlines()))
    except configparser.Error:  # its text quotes the line, which may be the secret's
        raise AccessDenied(
            f"verda's {path} is not an INI file. Write [default], and below it verda_client_id = ID and "
            "verda_client_secret = SECRET."
        ) from None
    profile = _variable("VERDA_PROFILE") or _chosen_profile(folder / "config.yaml") or "default"
    if profile not in profiles:
        raise AccessDenied(
            f"verda's {path} has no profile {profile!r}. Set VERDA_PROFILE to one that it has, or run "
            "`verda auth login`."
        )
    client_id, secret, url = (
        _bare(profiles[profile].get(f"verda_{key}", "")) for key in ("client_id", "client_secret", "base_url")
    )
    source = f"profile {profile!r} of {path}"
    if not (client_id and secret):
        raise AccessDenied(f"verda's {source} has no verda_client_{'secret' if client_id else 'id'}. {_FIX}")
    return Credentials(client_id, secret, _variable("VERDA_BASE_URL") or url or DEFAULT_URL, source)


def _chosen_profile(path: Path) -> str:
    """Returns the profile that `verda auth use` has chosen, or "" if it has chosen none."""
    try:
        settings = yaml.safe_load(_read(path) or "") or {}
        return str((settings.get("auth") or {}).get("profile") or "")
    except (yaml.YAMLError, AttributeError):
        raise AccessDenied(
            f"verda's {path} is not a YAML map with auth.profile. Mend it, or set VERDA_PROFILE."
        ) from None


def _read(path: Path) -> str | None:
    """Returns a file's text, or None if there is no such file."""
    try:
        return path.read_text(encoding="utf-8-sig")
    except FileNotFoundError:
        return None
    except OSError as error:
        raise AccessDenied(f"verda's {path} can't be read: {error.strerror}.") from None
    except UnicodeError:
        raise AccessDenied(f"verda's {path} is not UTF-8 text. Save it as UTF-8.") from None


def _variable(name: str) -> str:
    return _bare(os.environ.get(name, ""))


def _bare(value: str) -> str:
    return value.strip().strip("\"'")
