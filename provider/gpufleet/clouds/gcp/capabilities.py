"""What Google Cloud can do."""

import math

from gpufleet.model.capabilities import Capabilities, IdentityRule, KmsKeyRule, Option, TagRule, VolumeRule

CAPABILITIES = Capabilities(
    catalog="gcp",
    catalog_flags=frozenset({"gcp-a4", "gcp-g4", "gcp-dws-calendar-mode"}),
    catalog_zones=True,
    zones=True,
    spot=True,
    tokens=True,
    tells_quotas=True,
    host_keys=math.inf,
    volumes="attached",
    clusters=True,
    reservations=True,
    networks=True,
    switches_off=True,
    bucket_scheme="gs://",
    title="GCP",
    sdk="google.cloud.compute_v1",
    default_images=True,
    # Other characters become underscores.
    tags=TagRule(
        r"[^\W\d_].{0,62}",
        63,
        "Start the name with a letter, and keep it and the value to 63 characters",
        tolerated=r"[A-Za-z0-9_-]{1,60}=[A-Za-z0-9 .:/=_+@-]*",
    ),
    identity=IdentityRule(
        "vm_service_account",
        "a service account's address",
        r"[a-z0-9][a-z0-9._-]*@[a-z0-9.-]+\.gserviceaccount\.com",
        "is not a service account's address. Write NAME@PROJECT.iam.gserviceaccount.com.",
    ),
    # A key in `global`, or in a multi-region such as `us`, serves several regions.
    kms_key=KmsKeyRule(
        r"projects/[^/]+/locations/((?P<region>[a-z]+-[a-z]+\d+)|[^/]+)/keyRings/[^/]+/cryptoKeys/[^/]+",
        "projects/PROJECT/locations/REGION/keyRings/RING/cryptoKeys/NAME",
    ),
    volume_rule=VolumeRule(types=None, iops=True, multi_attach=True, encryption=True, tags=True),
    options=(("project", Option("The project's id.", "that of the credentials")),),
)
