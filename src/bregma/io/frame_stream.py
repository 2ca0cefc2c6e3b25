"""Collect the tracked 2D frames of an OpenIGTLink connection into sweeps."""

import select
import socket
import time
from collections.abc import Iterator
from typing import Any

import numpy as np

from bregma.errors import InputError
from bregma.geometry import Volume
from bregma.geometry.compounding import MAX_FRAME_COUNT, compound_frames
from bregma.io import igtl, voxels

SWEEP_TIMEOUT_SECONDS = 2.0  # Ten frame intervals of a scanner at 5 Hz.


class FrameCollector:
    """Holds the frames of the sweep in progress. Each is a volume of one slice."""

    def __init__(self) -> None:
        self._frames: list[Volume] = []
        self._error: str | None = None

    def add_frame(self, frame: Volume) -> None:
        """Store `frame`. After an error, the rest of the sweep is discarded."""
        count = len(self._frames) + 1
        if self._frames and (shape := self._frames[0].grid.shape) != frame.grid.shape:
            self._error = f"the frame size changed from {shape[:2]} to {frame.grid.shape[:2]}"
        elif count > MAX_FRAME_COUNT or count * frame.grid.size > voxels.MAX_VOXELS:
            self._error = (
                f"the sweep exceeds {MAX_FRAME_COUNT:,} frames or {voxels.MAX_VOXELS:,} pixels"
            )
        if self._error:
            self._frames.clear()
        else:
            self._frames.append(frame)

    def finish_sweep(self) -> Volume | None:
        """Reconstruct and release the stored frames, if there are any."""
        frames, error, self._frames, self._error = self._frames, self._error, [], None
        if error:
            raise InputError(error)
        if not frames:
            return None
        # A sender leaves the axes at the identity while the probe is not tracked.
        frames = [f for f in frames if not np.allclose(np.abs(f.grid.affine[:3, :3]), np.eye(3))]
        if not frames:
            raise InputError("expected a 3D image or tracked frames, received 2D without a pose")
        pixels = np.array([frame.data[..., 0].T for frame in frames], order="C")
        return compound_frames(pixels, np.array([frame.grid.affine for frame in frames]))


def receive_images(connection: socket.socket) -> Iterator[tuple[dict[str, Any], memoryview] | None]:
    """Yield each IMAGE message, and None once they pause for the sweep timeout or end."""
    deadline = None
    while message := igtl.receive_message(connection):
        if message[0]["message_type"] == "IMAGE":
            yield message
            deadline = time.monotonic() + SWEEP_TIMEOUT_SECONDS
        if deadline is not None:
            remaining = deadline - time.monotonic()
            if remaining <= 0 or not select.select([connection], [], [], remaining)[0]:
                deadline = None
                yield None
    yield None
