"""`bregma send`: send a result's images and verdict to an OpenIGTLink server, such as Slicer."""

import socket
from contextlib import suppress
from pathlib import Path

from bregma.errors import InputError
from bregma.execution.export_policy import (
    NO_VERDICT_REASON,
    STORED_VERDICT_REASON,
    find_parent_result,
    get_default_export_names,
    prepare_export_image,
)
from bregma.execution.igtl_messages import encode_export_image, encode_verdict, get_device_name
from bregma.io import igtl
from bregma.io.files import AnyPath
from bregma.io.images import read_image
from bregma.io.summary import read_summary

_DRAIN_TIMEOUT_SECONDS, _MAX_DRAIN_READS, _DRAIN_BUFFER_BYTES = 1, 100, 1 << 20


def run_send(
    source: AnyPath,
    *,
    host: str = "127.0.0.1",
    port: int = 18944,
    synthetic: bool = False,
    force: bool = False,
) -> list[str]:
    """Send one image or the primary output of a result, and return the device names used."""
    paths = [Path(source)]
    if summary := read_summary(Path(source)):
        names = get_default_export_names(summary["command"], synthetic=synthetic)
        paths = [Path(source, name) for name in names if name in summary["files"]]
        for path in paths:
            if not path.is_file() or find_parent_result(path) is None:
                raise InputError(f"{path}: it is gone, or has changed since Bregma wrote it")
    elif parent_result := find_parent_result(Path(source)):
        summary = parent_result[0]
    items = [
        prepare_export_image(path, read_image(path, allow_constant=True), force=force)
        for path in paths
    ]
    if not items:
        raise InputError(f"{source}: the result has no main image. Name one of its files")
    status = items[0].status
    reasons = (
        summary["reasons"] if summary and summary["verdict"] == status else [STORED_VERDICT_REASON]
    )
    # Also sent without a status, or the verdict on an earlier image would appear to apply.
    verdict = encode_verdict(status or "review", reasons if status else [NO_VERDICT_REASON])
    try:
        with socket.create_connection((host, port), igtl.SOCKET_TIMEOUT_SECONDS) as connection:
            igtl.send_message(connection, verdict)
            for item in items:
                igtl.send_message(connection, encode_export_image(item))
            _close_gracefully(connection)
    except OSError as error:
        raise InputError(
            f"{host}:{port}: {error.strerror or error}. Is an OpenIGTLink server listening there?"
        ) from error
    return [get_device_name(item) for item in items]


def _close_gracefully(connection: socket.socket) -> None:
    """Drain incoming data, since closing a socket with unread data discards unsent data."""
    connection.shutdown(socket.SHUT_WR)
    connection.settimeout(_DRAIN_TIMEOUT_SECONDS)
    with suppress(OSError):
        for _ in range(_MAX_DRAIN_READS):
            if not connection.recv(_DRAIN_BUFFER_BYTES):
                break
