from gpufleet.hosts.ssh.keys import public_key
from gpufleet.model.backends import CLOUDS
from gpufleet.resources.claim import ClaimArgs, ClaimProvider, StackIdentity
from gpufleet.resources.support.base import FORMAT, pack, unpack


def checked(olds, **args):
    return ClaimProvider().check(olds, {"format": FORMAT, "args": pack(ClaimArgs(**args))}).inputs


def test_a_preview_makes_no_key_but_shows_that_the_update_will(monkeypatch):
    monkeypatch.setitem(CLOUDS, "not_installed", "no_such_package")
    keyless = checked({})
    previewed = checked(keyless, needs_key=True, preview=True)
    assert "PRIVATE KEY" not in previewed["payload"]
    assert ClaimProvider().diff("claim", keyless, previewed).changes

    updated = checked(keyless, needs_key=True, backends=("aws", "not_installed"))
    assert public_key(unpack(updated["payload"], StackIdentity).private_key).startswith("ssh-rsa ")
    again = checked(updated, needs_key=True, preview=True)
    assert not ClaimProvider().diff("claim", updated, again).changes
