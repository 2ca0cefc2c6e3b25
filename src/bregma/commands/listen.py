"""`bregma intraop MRI --listen`: answer each sweep that arrives over OpenIGTLink."""

import gc
import socket
import socketserver
import tempfile
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from importlib import import_module
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np

from bregma.errors import InputError, format_error
from bregma.execution.export_policy import (
    NO_EXPORT,
    DicomOptions,
    ExportImage,
    get_primary_output,
    prepare_export_image,
)
from bregma.execution.igtl_replies import ReplyChannel
from bregma.geometry import Grid, Volume, sample_volume
from bregma.io import igtl
from bregma.io.frame_stream import FrameCollector, receive_images
from bregma.io.images import read_image, write_image
from bregma.io.summary import Summary
from bregma.progress import log
from bregma.provenance import NO_PROVENANCE
from bregma.ultrasound.sweep_history import RegisteredSweep
from bregma.verdict import Status, Verdict
from bregma.workflows.intraop import BrainShift

_MAX_QUEUED_MESSAGES = 4  # Per client.
_WARMUP_VOXEL_COUNT, _WARMUP_SPACING_MM = 120, 0.5
_CONE_RADIUS_MM, _CONE_HALF_LENGTH_MM = 18, 28
_LPS_HINT = (
    "The sweep's message states LPS coordinates. 3D Slicer ignores that flag, so if Slicer shows "
    "the sweep in the right position, its coordinates are RAS and the sender must state RAS."
)


class SweepServer(socketserver.ThreadingTCPServer):
    """Runs `intraop(ultrasound, out, on_registered=...)` on each sweep, one sweep at a time.

    Each run also gets the latest sweep whose registration passed, as `previous`. With
    `out`, each sweep and its whole result are kept there, as sweep-001 and onward.
    """

    daemon_threads = allow_reuse_address = True

    def __init__(
        self,
        intraop: Callable[..., Summary],
        address: tuple[str, int],
        out: Path | None = None,
        options: DicomOptions = NO_EXPORT,
    ) -> None:
        self._intraop, self._out, self._options = intraop, out, options
        self._sweep_lock = threading.Lock()
        self._sent_names: set[str] = set()
        self._mri_provenance = NO_PROVENANCE
        self._previous: RegisteredSweep | None = None
        if out:
            out.mkdir(parents=True, exist_ok=True)
        super().__init__(address, socketserver.BaseRequestHandler, bind_and_activate=False)
        try:
            self.server_bind()
        except OSError as error:
            self.server_close()
            raise InputError(
                f"{address[0]}:{address[1]}: can't listen ({error.strerror})"
            ) from error

    def warm_up(self, mri: Path) -> None:
        """Check the inputs and load the kernels, so that no real sweep waits."""
        volume = prepare_export_image(mri, read_image(mri), force=self._options.force).volume
        self._mri_provenance = volume.provenance
        with tempfile.TemporaryDirectory(prefix="bregma-") as temporary_directory:
            write_image(
                _simulate_warmup_sweep(volume), sweep := Path(temporary_directory, "sweep.nii")
            )
            self._intraop(sweep, Path(temporary_directory, "result"), synthesis=False)
        if self._options.synthetic:  # Running it could take a generator minutes.
            import_module("bregma.workflows.synthesis")

    def finish_request(self, request: Any, client_address: object) -> None:
        """Serve one client until it disconnects or its stream loses message framing."""
        connection: socket.socket = request
        connection.settimeout(igtl.SOCKET_TIMEOUT_SECONDS)
        channel, assembler = (
            ReplyChannel(connection, self._sent_names),
            igtl.VolumeAssembler(allow_frames=True),
        )
        collector = FrameCollector()
        queue_slots = threading.Semaphore(_MAX_QUEUED_MESSAGES)

        def handle_message(message: tuple[dict[str, Any], memoryview] | None) -> None:
            try:
                sweep = assembler.add_message(*message) if message else collector.finish_sweep()
                if sweep and sweep.grid.shape[2] == 1:
                    collector.add_frame(sweep)
                elif sweep:
                    self._process_sweep(sweep, channel, [_LPS_HINT] if assembler.is_lps else [])
                    gc.collect()  # The command line raises the collection threshold.
            except Exception as error:  # The next sweep may be valid.
                _publish_error(error, channel)
            finally:
                channel.flush()  # This bounds the memory held by unread replies.
                queue_slots.release()

        # Reading continues during processing, since some clients disconnect on a full buffer.
        with closing(channel):
            try:
                with ThreadPoolExecutor(1, "bregma-sweeps") as executor:
                    for message in receive_images(connection):
                        queue_slots.acquire()
                        executor.submit(handle_message, message)
                assembler.check_complete()
            except (InputError, OSError) as error:
                _publish_error(error, channel)

    def _process_sweep(
        self, sweep: Volume, channel: ReplyChannel, failure_hints: list[str]
    ) -> None:
        published: list[ExportImage] = []

        def publish(status: Status, reasons: Sequence[str], images: dict[str, Volume]) -> None:
            """Send the verdict with `images`, by file name, and blank the outdated ones."""
            items = [
                ExportImage(volume.inherit_provenance(self._mri_provenance), name, status)
                for name, volume in images.items()
            ]
            status = items[0].status or status
            if status == "fail":
                reasons, items = [*reasons, *failure_hints], items if self._options.force else []
            # The client already has an image that was sent with the same status.
            sent = {(item.name, item.status) for item in published}
            new_items = [item for item in items if (item.name, item.status) not in sent]
            channel.publish(status, reasons, new_items, retained=items)
            published[:] = items
            log.warning("Answered a sweep. Verdict: %s", status)

        def on_registered(result: BrainShift) -> None:
            images = {get_primary_output("intraop"): result.navigation.mri}
            publish(result.verdict.status, result.verdict.reasons, images)
            # Building on a `review` would pass that verdict on to every later sweep.
            if result.verdict.status == "pass":
                self._previous = result.registered_sweep

        def on_synthesised(verdict: Verdict, images: dict[str, Volume]) -> None:
            publish(verdict.status, verdict.reasons, get_published_images() | images)

        def get_published_images() -> dict[str, Volume]:
            return {item.name: item.volume for item in published}

        with self._sweep_lock, tempfile.TemporaryDirectory(prefix="bregma-") as temporary_directory:
            directory = self._out or Path(temporary_directory)
            names = (f"sweep-{number:03}" for number in count(1))
            out = directory / next(name for name in names if not any(directory.glob(f"{name}*")))
            write_image(sweep, path := out.with_suffix(".nii.gz"))
            summary = self._intraop(
                path,
                out,
                on_registered=on_registered,
                on_synthesised=on_synthesised if self._options.synthetic else None,
                **({"previous": self._previous} if self._previous else {}),
            )
            if published and summary["verdict"] != published[0].status:
                publish(summary["verdict"], summary["reasons"], get_published_images())
            if self._previous:
                _ = self._previous.tissue  # Cached now, so that the next sweep needn't wait for it.


def serve_sweeps(
    intraop: Callable[..., Summary],
    mri: Path,
    address: tuple[str, int],
    out: Path | None = None,
    options: DicomOptions = NO_EXPORT,
) -> None:
    """Serve until interrupted. The port opens only once everything is prepared."""
    with SweepServer(intraop, address, out, options) as server, suppress(KeyboardInterrupt):
        log.info("Warming up on a simulated sweep")
        server.warm_up(mri)
        server.server_activate()
        log.warning("Listening on %s:%d", *server.server_address)
        server.serve_forever()


def _publish_error(error: Exception, channel: ReplyChannel) -> None:
    cause = format_error(error)
    log.warning("A message couldn't be used: %s", cause)
    channel.publish("error", [cause])


def _simulate_warmup_sweep(mri: Volume) -> Volume:
    """Return a speckled cone of `mri`, which serves only to exercise the registration code."""
    subsampled = mri.crop_to_box(np.s_[::2, ::2, ::2])
    low, mean, high = np.nanmin(mri.data), np.nanmean(mri.data), np.nanmax(mri.data)
    centre = subsampled.with_data(subsampled.data > mean).compute_mask_centroid()
    grid = Grid.from_centre(_WARMUP_VOXEL_COUNT, _WARMUP_SPACING_MM, centre)
    points = grid.compute_points()
    x, y, z = np.moveaxis(points - centre, -1, 0)
    echo = np.nan_to_num(
        (sample_volume(mri, points, fill=low) - np.float64(low)) / (float(high) - low)
    )
    speckled = (20 + 200 * echo) * np.random.default_rng(0).uniform(0.6, 1, grid.shape)
    cone = (np.hypot(x, y) < _CONE_RADIUS_MM - z / 3) & (np.abs(z) < _CONE_HALF_LENGTH_MM)
    return Volume((speckled * cone).astype(np.uint8), grid)
