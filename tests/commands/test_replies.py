"""Test the state that a `--listen` client displays, with a stub for the registration."""

import socket
import threading
from contextlib import contextmanager
from types import SimpleNamespace

import numpy as np
import pyigtl
import pytest

from bregma import Grid, InputError, Verdict, Volume
from bregma.commands.listen import SweepServer
from bregma.execution.export_policy import DicomOptions
from bregma.io import igtl
from bregma.provenance import Provenance
from igtl_support import encode_sub_volume, read_messages
from support import make_oblique_grid, make_texture

SCAN = make_texture(make_oblique_grid((6, 7, 8)))
SWEEP_MESSAGE = igtl.encode_image_message(SCAN, "sweep")


@contextmanager
def start_server(outcomes, mri=SCAN, previous_sweeps=None, **options):
    """Each outcome is the status after registration and then the final one, as in `pass fail`."""
    remaining, previous_sweeps = iter(outcomes), [] if previous_sweeps is None else previous_sweeps

    def run_intraop(sweep, output_directory, on_registered, on_synthesised, previous=None):
        previous_sweeps.append(previous and previous.name)
        statuses = next(remaining).split()
        if statuses[0] != "error":
            verdict = Verdict.from_reason(statuses[0], "Because.")
            navigation = SimpleNamespace(mri=mri)
            registered = SimpleNamespace(name=f"sweep {len(previous_sweeps)}", tissue=None)
            on_registered(
                SimpleNamespace(verdict=verdict, navigation=navigation, registered_sweep=registered)
            )
        if statuses[-1] == "error":
            raise InputError("it is unusable")
        if on_synthesised and statuses[0] != "fail":
            images = dict.fromkeys(["navigation/simri.nii.gz", "navigation/updated.nii.gz"], SCAN)
            on_synthesised(verdict, images)
        return {"verdict": statuses[-1], "reasons": ["Because."]}

    with SweepServer(run_intraop, ("127.0.0.1", 0), None, DicomOptions(**options)) as server:
        server.server_activate()
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            yield server.server_address
        finally:
            server.shutdown()


def exchange_messages(address, content):
    with socket.create_connection(address, 60) as connection, connection.makefile("rb") as stream:
        connection.sendall(content)
        connection.shutdown(socket.SHUT_WR)
        return list(read_messages(stream))


def get_display(messages):
    """Return the last status and the names of the images that are not blank, as in 3D Slicer."""
    nodes = {message.device_name: message for message in messages}
    status = nodes.pop("verdict").string.split()[0]
    return status, {name for name, node in nodes.items() if node.image.any()}


def test_sweep_server_builds_on_latest_passed_sweep():
    outcomes, previous_sweeps = ["fail", "pass", "review", "fail", "pass", "pass"], []
    with start_server(outcomes, previous_sweeps=previous_sweeps) as address:
        exchange_messages(address, SWEEP_MESSAGE * len(outcomes))
    assert previous_sweeps == [None, None, "sweep 2", "sweep 2", "sweep 2", "sweep 5"]


@pytest.mark.parametrize("is_reconnecting", [False, True])
@pytest.mark.parametrize(
    ("outcomes", "options", "expected"),
    [
        (["pass"], {}, {"bregma_mri"}),
        (["pass", "fail"], {}, set()),
        (["review", "error"], {}, set()),
        (["pass error"], {}, set()),
        (["pass", "review"], {}, {"REVIEW_mri"}),
        (["review", "fail", "pass"], {}, {"bregma_mri"}),
        (["pass", "fail"], {"force": True}, {"FAILED_mri"}),
        (["fail", "pass"], {"force": True}, {"bregma_mri"}),
        (["pass", "pass fail"], {"synthetic": True}, set()),
        (
            ["pass", "pass review"],
            {"synthetic": True},
            {"REVIEW_mri", "REVIEW_SYNTHETIC_sim", "REVIEW_SYNTHETIC_upd"},
        ),
    ],
)
def test_sweep_server_leaves_only_current_images(outcomes, options, expected, is_reconnecting):
    contents = [SWEEP_MESSAGE] * len(outcomes)
    with start_server(outcomes, **options) as address:
        messages = [
            message
            for content in (contents if is_reconnecting else [b"".join(contents)])
            for message in exchange_messages(address, content)
        ]
    assert get_display(messages) == (outcomes[-1].split()[-1], expected)


def test_sweep_server_obeys_provenance_of_mri():
    with start_server(["pass"], SCAN.inherit_provenance(Provenance("fail"))) as address:
        assert get_display(exchange_messages(address, SWEEP_MESSAGE)) == ("fail", set())
    with start_server(["pass"], SCAN.inherit_provenance(Provenance(synthetic=True))) as address:
        assert get_display(exchange_messages(address, SWEEP_MESSAGE))[1] == {"SYNTHETIC_mri"}


def test_sweep_server_answers_sub_volumes_once_complete():
    first, second = (encode_sub_volume(SCAN, np.s_[:, :, z : z + 4]) for z in (0, 4))
    with start_server(["pass"]) as address:
        assert get_display(exchange_messages(address, first + second)) == ("pass", {"bregma_mri"})
        assert get_display(exchange_messages(address, first)) == ("error", set())


def test_sweep_server_mentions_lps_flag_after_fail():
    message = pyigtl.ImageMessage(SCAN.data.T, SCAN.grid.affine, "lps").pack()
    with start_server(["fail"]) as address:
        assert "states LPS" in exchange_messages(address, message)[0].string


def test_sweep_server_serves_others_while_client_does_not_read(monkeypatch):
    monkeypatch.setattr(
        igtl, "SOCKET_TIMEOUT_SECONDS", 600
    )  # a blocked server would time the test out
    mri = Volume(np.ones((256, 256, 256), np.uint8), Grid.from_centre(256, 1.0))
    with start_server(["pass"] * 9, mri) as address, socket.create_connection(address) as stalled:
        stalled.sendall(SWEEP_MESSAGE * 8)
        stalled.recv(1)
        assert get_display(exchange_messages(address, SWEEP_MESSAGE)) == ("pass", {"bregma_mri"})
