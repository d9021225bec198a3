"""Finds the account's API key where Runpod's own tools keep it."""

import os
import re
import sys
from pathlib import Path

from gpufleet.clouds.errors import AccessDenied

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

VARIABLE = "RUNPOD_API_KEY"
FILE = "~/.runpod/config.toml"


def find_key() -> tuple[str, str]:
    """Returns the key, and the variable or file that it came from."""
    key, source = os.environ.get(VARIABLE, "").strip(), VARIABLE
    if not key:
        key, source = _key_in_file(), FILE
    if not key:
        raise AccessDenied(
            f"runpod has no API key. Set {VARIABLE}, or `api_key` under `[default]` in {FILE}."
        )
    if not re.fullmatch(r"[\w.~+/=-]+", key, re.ASCII):
        raise AccessDenied(
            f"The runpod API key in {source} has a space, a quote or another character that no key has. "
            "Copy it again."
        )
    return key, source


def _key_in_file() -> str:
    try:
        config = tomllib.loads(Path(FILE).expanduser().read_text(encoding="utf-8-sig"))
    except FileNotFoundError:
        return ""
    except UnicodeError:
        raise AccessDenied(f"{FILE}, which has the runpod API key, is not UTF-8. Save it as that.") from None
    except (OSError, tomllib.TOMLDecodeError) as error:
        raise AccessDenied(
            f"{FILE} can't be read: {error}. Mend it, or set {VARIABLE} to the runpod API key."
        ) from None
    # The Python SDK writes the first form, and runpodctl the others.
    profile = config.get("default")
    key = profile.get("api_key") if isinstance(profile, dict) else None
    return str(key or config.get("apikey") or config.get("apiKey") or "").strip()
