"""Finds the name by which hosts tell others who is using them."""

import getpass
import os
from contextlib import suppress

# A CI runner's account says nothing, but these name whoever set off the run.
_CI_VARIABLES = ("GITHUB_ACTOR", "GITLAB_USER_LOGIN")


def deployer_name() -> str:
    """Returns the name of the person who runs this, or "" if it has none."""
    if name := next(filter(None, map(os.environ.get, _CI_VARIABLES)), None):
        return name
    with suppress(KeyError, OSError):  # as in a container whose uid has no account
        return getpass.getuser()
    return ""
