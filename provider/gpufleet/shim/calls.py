"""The calls that the client makes. Each imports only what it needs, since it is compiled on every call."""

from __future__ import annotations

import json
import sys
from typing import Any

from . import home
from .errors import Refusal
from .folder import Folder, Json, locked

REPLY = b"\n\0gpufleet\0"  # login scripts may print before it


def answer(source: bytes) -> None:
    """Reads one request from stdin, and writes its reply to stdout. Logs and outputs follow it."""
    request = json.loads(sys.stdin.buffer.readline())
    try:
        if not sys.platform.startswith("linux"):
            raise Refusal(f"it runs {sys.platform}, and jobs need Linux")
        folder = Folder.of_user()
        try:
            folder.read_settings()
            reply = {"result": _dispatch(folder, request, source)}
        except OSError as error:
            raise Refusal(home.explain(folder, error)) from error
    except (Refusal, OSError) as error:
        reply = {"error": str(error)}
    sys.stdout.buffer.write(REPLY + json.dumps(reply).encode() + b"\n")
    sys.stdout.buffer.flush()
    if request["call"] == "read" and "result" in reply:
        from .reading import send

        send(folder, request, sys.stdout.buffer)
    if request["call"] == "hold" and reply.get("result"):
        from .holds import keep

        keep(folder, sys.stdout.buffer)


def _dispatch(folder: Folder, request: Json, source: bytes) -> Any:
    call = request["call"]
    if call == "observe":
        # Or jobs would be planned for a host that can have no shim.
        if not folder.settings.exists() and (obstacle := home.obstacle(folder)):
            raise Refusal(obstacle)
        return _observe(folder)
    if call == "hold":
        return _hold(folder)
    if call == "checkup":
        from .checkup import checkup

        return checkup(folder)
    is_work = call in ("deliver", "mount", "configure", "drain") or request.get("what") in ("outputs", "runs")
    if is_work and folder.node_settings.exists() and not _hold(folder):
        raise Refusal("it is switching itself off, and the next `pulumi up` starts it again")
    if call in ("install", "uninstall"):
        from .install import install, uninstall

        if call == "install":
            return install(folder, request["holder"], source, request.get("startup"))
        return uninstall(folder, request["holder"], request["public_key"])
    if call == "configure":
        from .install import configure

        return configure(folder, request["settings"])
    if call in ("mount", "unmount"):
        from .volumes import mount, unmount

        if call == "mount":
            return mount(folder, request["mount"])
        return unmount(folder, request["owner"], request["volume"])
    if call == "read":
        from .reading import reply_to

        if is_work:
            _await_startup(folder)
        return reply_to(folder, request)
    if call == "missing_uploads":
        from .archives import stored

        return sorted(set(request["digests"]).difference(stored(folder)))
    if call == "deliver":
        from .delivery import deliver

        return deliver(folder, request, sys.stdin.buffer, source)
    if call == "drain":
        return _drain(folder, request["by"])
    if call == "mark_sent":
        from .outbox import mark_sent

        return mark_sent(folder, request["owner"], request["ids"], request["url"])
    return _control(folder, request)


def _control(folder: Folder, request: Json) -> Any:
    from . import control

    if request["call"] == "remove":
        return control.answer_remove(folder, request["owner"], request["ids"])
    if request["call"] == "vacate":
        control.vacate(folder, request["owner"])
    else:
        control.answer_stop(folder, request)
    return _observe(folder)


def _drain(folder: Folder, by: str | None) -> Json:
    """Drains the host in the name of `by`, or for None ends the drain and starts what then fits."""
    from . import dispatcher_service, drain

    had_drain, notice_error = folder.drain.exists(), ""
    if by is None:
        with locked(folder.path):
            drain.end(folder)
        dispatcher_service.start_what_fits(folder)
    else:
        notice_error = drain.begin(folder, by)
    return {"report": _observe(folder), "had_drain": had_drain, "notice_error": notice_error}


def _hold(folder: Folder) -> bool:
    from .holds import take

    return take(folder)


def _await_startup(folder: Folder) -> None:
    """Waits for a start-up that is under way, since outputs may be on what its script mounts."""
    from . import processes, service, startup

    processes.wait_until(lambda: not (startup.is_running(folder) and service.is_running(folder)), None)


def _observe(folder: Folder) -> Json:
    from .observe import observe

    return observe(folder)
