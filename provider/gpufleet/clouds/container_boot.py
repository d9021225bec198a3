"""Makes the command that turns a container of any image into a host that we can log in to."""

from collections.abc import Iterable

from gpufleet.shim import pod
from gpufleet.shim.folder import CONTAINER_LOGIN

# A login gets none of the image's variables, so that they can't harm the shim. Jobs get them from this file.
_SAVE_IMAGE = """
import json, os, sys
file, pid, *hidden = sys.argv[1:]
with open("/proc/%s/environ" % pid, "rb") as source:
    pairs = [os.fsdecode(entry).partition("=") for entry in source.read().split(bytes(1))]
env = {name: value for name, _, value in pairs if name and name not in hidden}
with open(file, "w") as saved:
    json.dump({"env": env, "working_dir": os.getcwd()}, saved)
"""

# Debian's python3-minimal lacks some of these modules.
_CHECK_PYTHON = """
import ctypes, json, os, sys, tarfile, zlib
sys.version_info < (3, 8) and sys.exit(1)
print(os.path.realpath(sys.executable))
"""

# A shell that waits also reaps the orphans that process 1 inherits.
_STAY_UP = 'trap "exit 0" TERM INT; while :; do "$@" & wait $!; sleep 1; done'

_BOOT = r"""
folder=$1 image_file=$2 job_login=$3 key=$4 save_image=$5 check_python=$6 stay_up=$7
shift 7
fail() { echo "gpufleet: this image can't be a node: $1" >&2; exit 1; }
has() { command -v "$1" >/dev/null 2>&1; }

image_path=$PATH
unset LD_LIBRARY_PATH LD_PRELOAD PYTHONHOME PYTHONPATH "$@"
export PATH=/usr/sbin:/usr/bin:/sbin:/bin:/usr/local/sbin:/usr/local/bin
[ "$(id -u)" = 0 ] || fail "it does not start as root. Build it with USER root, and give the job a user."

add() {
    if has apt-get; then
        # One broken source fails the update, though the others will do.
        [ -n "$updated" ] || apt-get -qq -o Acquire::Retries=3 update
        updated=yes
        DEBIAN_FRONTEND=noninteractive apt-get -qq -o Acquire::Retries=3 \
            -o Dpkg::Options::=--force-confold install --no-install-recommends "$1"
    elif has dnf; then dnf install -y "$1"
    elif has microdnf; then microdnf install -y "$1"
    elif has yum; then yum install -y "$1"
    elif has apk; then apk add --no-cache "$2"
    else fail "it has no $1, and no apt-get, dnf, yum or apk to install that with. Add $1 to it."
    fi </dev/null
}
find_python() {
    for path in "$PATH" "$image_path"; do
        for name in python3 python3.11 python3.9 python3.8 python; do
            python=$(PATH=$path; "$name" -I -S -c "$check_python" 2>/dev/null) && return
        done
    done
    return 1
}

updated=
has sshd || add openssh-server openssh
has sshd || fail "openssh-server could not be installed. Add it to the image."
for package in python3 python3.11 python39 python3.8; do
    find_python && break
    add $package $package
done
find_python || fail "Python 3.8 or later could not be installed. Add it to the image."

set -e
trap 'fail "setting up its SSH server failed, as the lines above tell."' EXIT
umask 022
mkdir -p "$folder/bin" /run/sshd /var/empty
umask 077
ln -sf "$python" "$folder/bin/python3"
"$python" -I -S -c "$save_image" "$image_file" $$ "$@"
# Never the image's own host key, which everyone who can pull it has.
[ -s "$folder/host_key" ] || ssh-keygen -q -t ed25519 -N "" -C "" -f "$folder/host_key"
# Without PAM, sshd takes a password that starts with ! for a locked account. * matches no password either.
if grep -qs '^root:!' /etc/shadow; then sed -i 's/^root:![^:]*/root:*/' /etc/shadow; fi
# The name by which SSH enters a job. Only the server that the shim starts for that admits it.
grep -q "^$job_login:" /etc/passwd || echo "$job_login:*:0:0::/root:/bin/sh" >>/etc/passwd
# With SHLVL, bash does not read the image's .bashrc before a command.
login_path=$folder/bin:$PATH:/usr/local/nvidia/bin:/opt/rocm/bin
printf 'environment="PATH=%s",environment="SHLVL=1" %s\n' "$login_path" "$key" >"$folder/authorized_keys"
printf '%s\n' "Port 22" "HostKey $folder/host_key" "AuthorizedKeysFile $folder/authorized_keys" \
    "AllowUsers root" "PermitRootLogin prohibit-password" "PasswordAuthentication no" \
    "ChallengeResponseAuthentication no" "PermitUserEnvironment yes" "StrictModes no" "UseDNS no" \
    "PidFile none" "Subsystem sftp internal-sftp" >"$folder/sshd_config"
sshd=$(command -v sshd)
"$sshd" -t -f "$folder/sshd_config"
umask 022
cd /
exec env -i PATH="$PATH" /bin/sh -c "$stay_up" gpufleet "$sshd" -D -e -f "$folder/sshd_config"
"""


def boot_command(public_key: str, hidden: Iterable[str] = ()) -> list[str]:
    """Returns the argv that takes the place of an image's entrypoint and command. It must run as root.

    It installs sshd and Python if they are missing, and admits the key as root on port 22. `hidden` names the
    container's variables that no job may see, such as the cloud's own key and our marks.
    """
    values = [pod.FOLDER, pod.IMAGE_FILE, CONTAINER_LOGIN, public_key.strip()]
    return ["/bin/sh", "-c", _BOOT, "gpufleet", *values, _SAVE_IMAGE, _CHECK_PYTHON, _STAY_UP, *hidden]
