"""Names the auxiliary resources that can have no tags, such as an account's SSH keys, and recognises them."""

import hashlib
import re

_NAME = re.compile(r"gpufleet-(?P<owner>[0-9a-f]{12})-(?P<region>.+)-[0-9a-f]{8}")


def aux_name(owner: str, region: str, content: str) -> str:
    """Returns the name of the owner's thing with this content. No secret may be the content."""
    return f"gpufleet-{owner}-{region}-{hashlib.sha256(content.encode()).hexdigest()[:8]}"


def aux_owner(name: str, region: str) -> str:
    """Returns the owner that a name gives, or "" unless gpufleet made the thing for this region."""
    match = _NAME.fullmatch(name)
    return match["owner"] if match and match["region"] == region else ""
