"""Turns botocore's errors into ours."""

from botocore import exceptions as sdk

from gpufleet.clouds.errors import (
    AccessDenied,
    CloudError,
    InUse,
    NoCapacity,
    NoQuota,
    OutcomeUnknown,
    Throttled,
    TokenSpent,
)

_CODES: dict[type[CloudError], tuple[str, ...]] = {
    NoCapacity: (
        "InsufficientInstanceCapacity",
        "InsufficientCapacity",
        "InsufficientHostCapacity",
        "InsufficientVolumeCapacity",
        "InsufficientAddressCapacity",
        "InsufficientFreeAddressesInSubnet",
        "UnfulfillableCapacity",
        "SpotMaxPriceTooLow",
        "Unsupported",
        "ReservationCapacityExceeded",
        "InvalidCapacityReservationId.NotFound",
    ),
    NoQuota: (
        "VcpuLimitExceeded",
        "InstanceLimitExceeded",
        "MaxSpotInstanceCountExceeded",
        "AddressLimitExceeded",
        "VolumeLimitExceeded",
        "NetworkInterfaceLimitExceeded",
        "PlacementGroupLimitExceeded",
        "SecurityGroupLimitExceeded",
        "PendingVerification",
    ),
    Throttled: ("RequestLimitExceeded", "EC2ThrottledException", "Throttling", "TooManyRequestsException"),
    TokenSpent: ("IdempotentInstanceTerminated", "IdempotentParameterMismatch"),
    InUse: (
        "InvalidPlacementGroup.InUse",
        "InvalidIPAddress.InUse",
        "InvalidGroup.InUse",
        "DependencyViolation",
        "VolumeInUse",
        "IncorrectState",
        "IncorrectInstanceState",
        "IncorrectModificationState",
    ),
}
_KINDS = {code: kind for kind, codes in _CODES.items() for code in codes}
_NO_PERMISSION = ("UnauthorizedOperation", "AccessDenied", "AccessDeniedException")
_NO_LOGIN = (
    "AuthFailure",
    "RequestExpired",
    "ExpiredToken",
    "InvalidClientTokenId",
    "SignatureDoesNotMatch",
    "OptInRequired",
    "Blocked",
)
_NO_CREDENTIALS = (
    sdk.NoCredentialsError,
    sdk.PartialCredentialsError,
    sdk.CredentialRetrievalError,
    sdk.ProfileNotFound,
    sdk.SSOError,
    sdk.TokenRetrievalError,
)
_HOW_TO_LOG_IN = "Log in with `aws configure` or `aws sso login`, or set AWS_PROFILE."


def code_of(error: BaseException | None) -> str:
    """AWS's code for an error of ours or of botocore's."""
    if isinstance(error, CloudError):
        error = error.__cause__
    return str(error.response.get("Error", {}).get("Code", "")) if isinstance(error, sdk.ClientError) else ""


def translate(error: Exception, action: str, region: str) -> CloudError:
    """`action` is as IAM spells it: ec2:RunInstances."""
    where = f"AWS {region}, {action}"
    if isinstance(error, _NO_CREDENTIALS):
        return AccessDenied(f"AWS has no usable credentials: {error}. {_HOW_TO_LOG_IN}")
    if not isinstance(error, sdk.ClientError):
        lost = isinstance(error, (sdk.ConnectionError, sdk.HTTPClientError, sdk.IncompleteReadError))
        kind = OutcomeUnknown if lost or not isinstance(error, sdk.BotoCoreError) else CloudError
        return kind(f"{where}: {error}")
    code = code_of(error)
    said = f"{where}: {code}: {error.response.get('Error', {}).get('Message', '')}".rstrip(". ")
    if code in _NO_PERMISSION:
        return AccessDenied(f"{said}. Check that your IAM policy has the permission {action}.")
    if code in _NO_LOGIN:
        return AccessDenied(f"{said}. {_HOW_TO_LOG_IN} The account must also have {region} enabled.")
    # The code comes first: a sold-out zone answers with status 500.
    status = error.response.get("ResponseMetadata", {}).get("HTTPStatusCode", 0)
    kind = _KINDS.get(code, OutcomeUnknown if status >= 500 else CloudError)
    # A list of attempts names each place already.
    listed = issubclass(kind, NoCapacity) and action == "ec2:RunInstances"
    return kind(said.removeprefix(f"{where}: ") if listed else said)
