"""The OpenIGTLink replies to one client, which keep it from showing an outdated image."""

import socket
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import numpy as np

from bregma.execution.export_policy import ExportImage, get_primary_output
from bregma.execution.igtl_messages import encode_export_image, encode_verdict, get_device_name
from bregma.geometry import Grid, Volume
from bregma.io import igtl

# OpenIGTLink cannot delete an image, so a blank one replaces it.
_BLANK_IMAGE = Volume(np.zeros((2, 2, 2), np.uint8), Grid.from_centre(2, 1.0))
_MAIN_IMAGE_NAMES = {
    get_device_name(ExportImage(_BLANK_IMAGE, get_primary_output("intraop"), status))
    for status in ("pass", "review")
}


class ReplyChannel:
    """Sends from its own thread, so that a client that does not read delays no other client.

    `server_names` holds every image name that the server has used. All its channels share the
    set, since a client keeps its images when it reconnects.
    """

    def __init__(self, connection: socket.socket, server_names: set[str]) -> None:
        self._connection, self._server_names = connection, server_names
        self._blank_names: set[str] = set()
        self._sender = ThreadPoolExecutor(1, "bregma-replies")

    def publish(
        self,
        status: str,
        reasons: Sequence[str],
        items: Sequence[ExportImage] = (),
        *,
        retained: Sequence[ExportImage] = (),
    ) -> None:
        """Send the verdict and `items`, and blank each earlier image but those in `retained`."""
        sent_names = set(map(get_device_name, items))
        current_names = sent_names | set(map(get_device_name, retained))
        self._server_names |= sent_names
        if not current_names:  # The client may have an image from before a server restart.
            self._server_names |= _MAIN_IMAGE_NAMES
        stale_names = self._server_names - current_names - self._blank_names
        self._blank_names = (self._blank_names | stale_names) - sent_names
        for message in (
            encode_verdict(status, reasons),
            *(igtl.encode_image_message(_BLANK_IMAGE, name) for name in sorted(stale_names)),
            *map(encode_export_image, items),
        ):
            self._sender.submit(self._transmit, message)

    def flush(self) -> None:
        """Wait until every queued message has been sent or has timed out."""
        self._sender.submit(lambda: None).result()

    def close(self) -> None:
        """Flush the queue and stop the sending thread."""
        self._sender.shutdown()

    def _transmit(self, message: bytes) -> None:
        with suppress(OSError):  # A disconnect must not abort the run on disk.
            igtl.send_message(self._connection, message)
