"""What Microsoft Azure can do."""

import math

from gpufleet.model.capabilities import Capabilities, IdentityRule, KmsKeyRule, Option, TagRule, VolumeRule

CAPABILITIES = Capabilities(
    catalog="azure",
    zones=True,
    numbered_zones=True,
    spot=True,
    spot_caps=True,
    tokens=True,
    tells_quotas=True,
    host_keys=math.inf,
    volumes="attached",
    clusters=True,
    reservations=True,
    networks=True,
    switches_off=True,
    deallocates=True,
    bucket_scheme="az://",
    title="Azure",
    sdk="azure.mgmt.compute",
    default_images=True,
    default_network=False,
    tags=TagRule(r"[^<>%&\\?/]+", 256, "Leave < > % & \\ ? and / out of the name"),
    identity=IdentityRule(
        "vm_managed_identity",
        "a user-assigned managed identity, as `RESOURCE_GROUP/NAME` or by its resource id",
        r"(?i)([\w.()-]+|/subscriptions/[0-9a-f-]{36}/resourceGroups/[\w.()-]+"
        r"/providers/Microsoft\.ManagedIdentity/userAssignedIdentities)/[\w-]+",
        "is not a user-assigned managed identity. Write RESOURCE_GROUP/NAME, or its whole resource id.",
    ),
    kms_key=KmsKeyRule(
        r"(?i)/subscriptions/[^/]+/resourceGroups/[^/]+/providers/Microsoft\.Compute/diskEncryptionSets/[^/]+",
        "the resource id of a disk encryption set",
    ),
    volume_rule=VolumeRule(types=None, iops=True, multi_attach=True, encryption=True, tags=True),
    options=(
        ("subscription_id", Option("The subscription's id.", "`$AZURE_SUBSCRIPTION_ID`")),
        ("resource_group", Option("An existing resource group to hold what is made.")),
    ),
)
