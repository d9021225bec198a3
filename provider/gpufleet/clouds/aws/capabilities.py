"""What Amazon Web Services can do."""

from gpufleet.model.capabilities import Capabilities, IdentityRule, KmsKeyRule, TagRule, VolumeRule

CAPABILITIES = Capabilities(
    catalog="aws",
    zones=True,
    spot=True,
    spot_caps=True,
    tokens=True,
    tells_quotas=True,
    host_keys=8,  # each takes a call, and a launch of any size must make few
    volumes="attached",
    clusters=True,
    reservations=True,
    reservation_prefix="cr-",
    networks=True,
    public_route=True,
    switches_off=True,
    stops_spot=False,
    bucket_scheme="s3://",
    title="AWS",
    sdk="boto3",
    default_images=True,
    tags=TagRule(
        r"(?i)(?!aws:).{1,128}", 256, "Use a name of up to 128 characters with no aws: at its start"
    ),
    identity=IdentityRule(
        "iam_instance_profile",
        "an instance profile's name or ARN",
        r"(arn:aws[a-z-]*:iam::\d{12}:instance-profile/([!-~]+/)?)?[A-Za-z0-9_+=,.@-]{1,128}",
        "is not an instance profile. Write its name, or arn:aws:iam::ACCOUNT:instance-profile/NAME.",
    ),
    kms_key=KmsKeyRule(
        r"(arn:aws[a-z-]*:kms:(?P<region>[a-z0-9-]+):\d{12}:(key/|(?=alias/)))?"
        r"(alias/[\w/-]+|mrk-[0-9a-f]{32}|[0-9a-f-]{36})",
        "arn:aws:kms:REGION:ACCOUNT:key/ID, or alias/NAME",
    ),
    volume_rule=VolumeRule(types=None, iops=True, multi_attach=True, encryption=True, tags=True),
)
