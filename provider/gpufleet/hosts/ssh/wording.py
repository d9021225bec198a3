"""The errors that both SSH clients raise, so that they read the same."""

from gpufleet.hosts.errors import Unreachable


def cannot_forward(label: str, host: str, port: int, *, lost: bool, forbidden: bool) -> Unreachable:
    why = ": the SSH connection was lost" if lost else ""
    if forbidden:
        why = ": its sshd forbids that. See AllowTcpForwarding and PermitOpen in its sshd_config"
    return Unreachable(f"Cannot reach {host}:{port} from {label}{why}.")


def lost_connection(label: str, program: str) -> Unreachable:
    return Unreachable(f"Lost the connection to {label} while `{program}` ran.")
