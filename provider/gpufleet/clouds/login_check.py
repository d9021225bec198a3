"""Turns one call to a cloud into the answer of `check_login`."""

from collections.abc import Callable

from gpufleet.clouds.errors import AccessDenied, CloudError
from gpufleet.model.checks import Check

TRY_AGAIN = "Run this again once the cloud answers."


def login_check(log_in: Callable[[], str], fix: str) -> Check:
    """Calls `log_in`, which returns whose the credentials are. `fix` is the advice on a denial."""
    try:
        return Check("login", "credentials", "passed", log_in())
    except AccessDenied as error:
        return Check("login", "credentials", "failed", str(error).removesuffix(f" {fix}"), fix)
    except CloudError as error:
        return Check("login", "credentials", "unknown", str(error), TRY_AGAIN)
