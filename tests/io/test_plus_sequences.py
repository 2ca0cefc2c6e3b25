import socket
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyigtl
import pytest

from bregma import Affine, Grid, InputError, Volume, read_image
from bregma.commands.convert import run_convert
from bregma.commands.listen import SweepServer
from bregma.geometry import sample_volume
from bregma.geometry.compounding import compound_frames
from bregma.io import frame_stream, igtl
from plus_support import sample_frames, write_sequence

GRID = Grid.from_centre(40, Affine.rigid((20, -10, 35)).matrix[:3, :3] * 0.5, (30, -20, 10))
INNER_POINTS = GRID.crop_to_box(np.s_[6:-6:2, 6:-6:2, 6:-6:2]).compute_points()
CALIBRATION = Affine.rigid((80, 5, -30), (4, 5, 6)).matrix @ np.diag([0.25, 0.25, 0.25, 1])


def compute_intensity(points):
    return 120 + 30 * np.sin(points / (3, 4, 5)).sum(axis=-1)


def measure_error(volume):
    return np.abs(sample_volume(volume, INNER_POINTS) - compute_intensity(INNER_POINTS)).max()


@pytest.fixture(scope="module")
def sweep():
    return sample_frames(Volume(compute_intensity(GRID.compute_points()), GRID), 16, (80, 72))


@pytest.mark.parametrize("name", ["a.igs.mha", "a.igs.nrrd", "plain.mha"])
def test_read_image_parallel_frames(name, tmp_path):
    frames = np.random.default_rng(0).integers(0, 255, (4, 5, 6), np.uint8)
    poses = [GRID.crop_to_box(np.s_[:, :, index:]).affine for index in range(4)]
    volume = read_image(write_sequence(tmp_path / name, frames, {"ImageToReference": poses}))
    assert np.array_equal(volume.data, frames.T)
    assert np.allclose(volume.grid.affine, GRID.affine, atol=1e-5)


@pytest.mark.parametrize(("orientation", "axes"), [("MFA", ()), ("UF", 2), ("MN", 1)])
def test_read_image_uneven_frames(sweep, orientation, axes, tmp_path):
    frames, transforms = np.flip(sweep[0], axes), {"ImageToReference": sweep[1]}
    path = write_sequence(tmp_path / "a.mha", frames, transforms, orientation=orientation)
    assert measure_error(read_image(path)) < 4


def test_convert_calibration_and_invalid_frames(sweep, tmp_path):
    frames, poses = sweep[0].copy(), sweep[1]
    references = np.array([Affine.rigid((index, 40, 9), (0, 900, 0)).matrix for index in range(16)])
    probes = references @ poses @ np.linalg.inv(CALIBRATION)
    frames[4], references[9] = 255, np.eye(4)
    path = write_sequence(
        tmp_path / "a.igs.nrrd",
        frames,
        {"ProbeToTracker": probes, "ReferenceToTracker": references},
        overrides={
            "Seq_Frame0004_ImageStatus": "INVALID",
            "Seq_Frame0009_ReferenceToTrackerTransformStatus": "MISSING",
        },
    )
    with pytest.raises(InputError, match="`probe_calibration`"):
        read_image(path)
    np.savetxt(tmp_path / "probe.txt", CALIBRATION)
    run_convert(path, tmp_path / "a.nii", probe_calibration=tmp_path / "probe.txt")
    assert measure_error(read_image(tmp_path / "a.nii")) < 6
    numbers = (tmp_path / "probe.txt").read_text()
    (tmp_path / "c.xml").write_text(
        f'<P><Transform From="Image" To="Probe" Matrix="{numbers}"/></P>'
    )
    assert "2 of 16 frames" in read_image(path, probe_calibration=tmp_path / "c.xml").notes[-1]


def test_read_image_gap_stays_empty(sweep, tmp_path):
    kept = [0, 1, 2, 13, 14, 15]
    path = write_sequence(tmp_path / "a.mha", sweep[0][kept], {"ImageToReference": sweep[1][kept]})
    volume = read_image(path)
    assert sample_volume(volume, GRID.centre) == volume.data.min()
    assert "not filled" in volume.notes[-1]


@pytest.mark.parametrize(
    ("overrides", "cause"),
    [
        ({"DimSize": "640 480 2000"}, "limit"),
        ({"DimSize": "2 2 30000"}, "limit"),
        ({"DimSize": "80 72 17"}, "cut off"),
        ({"DimSize": "80 72 15"}, "more pixels"),
        ({"UltrasoundImageOrientation": "XX"}, "orientation"),
        (
            {"Seq_Frame0003_ImageToReferenceTransform": "1 0 0 9e4 0 1 0 9e4 0 0 1 0 0 0 0 1"},
            "span",
        ),
        ({"Seq_Frame0003_ImageToReferenceTransform": "30 0 0 0 0 1 0 0 0 0 1 0 0 0 0 1"}, "span"),
    ],
)
def test_read_image_invalid_sequence(sweep, overrides, cause, tmp_path):
    transforms = {"ImageToReference": sweep[1]}
    with pytest.raises(InputError, match=cause):
        read_image(write_sequence(tmp_path / "a.mha", sweep[0], transforms, overrides=overrides))


def test_compound_frames_blended_edge():
    """A uniform ball, blended by linear sampling, keeps its radius and has no dark rim."""
    radii = np.linalg.norm(GRID.compute_points() - GRID.centre, axis=-1)
    ball = Volume(200.0 * (radii < 7), GRID)
    volume = compound_frames(*sample_frames(ball, 60, (80, 80)))
    values = volume.data[volume.data > 0]
    radius_mm = np.cbrt(len(values) * volume.grid.voxel_volume * 3 / 4 / np.pi)
    assert radius_mm == pytest.approx(7, abs=0.25)  # Half a voxel.
    assert np.percentile(values, 5) > 140


def test_read_image_untracked_probe(sweep, tmp_path):
    path = write_sequence(tmp_path / "a.mha", sweep[0], {"ImageToReference": [np.eye(4)] * 16})
    with pytest.raises(InputError, match="not tracked"):
        read_image(path)


def test_receive_images_pause_ends_sweep(sweep, monkeypatch):
    monkeypatch.setattr(frame_stream, "SWEEP_TIMEOUT_SECONDS", 0.2)
    assembler, collector = igtl.VolumeAssembler(allow_frames=True), frame_stream.FrameCollector()
    messages = [
        pyigtl.ImageMessage(frame[None], pose, "ras").pack()
        for frame, pose in zip(*sweep, strict=True)
    ]
    sender, receiver = socket.socketpair()
    with sender, receiver:
        receiver.settimeout(5)
        sender.sendall(messages.pop(0))
        for message in iter(frame_stream.receive_images(receiver).__next__, None):
            collector.add_frame(assembler.add_message(*message))
            sender.sendall(messages.pop(0) if messages else b"")
    assert measure_error(collector.finish_sweep()) < 4
    assert collector.finish_sweep() is None


def test_sweep_server_tracked_frames(sweep):
    received = []
    server = SweepServer(lambda path, *_, **__: received.append(read_image(path)), ("127.0.0.1", 0))
    with server, socket.socket() as sender:
        server.server_activate()
        sender.connect(server.server_address)
        connection, _ = server.socket.accept()
        with connection, ThreadPoolExecutor(1) as executor:
            served = executor.submit(server.finish_request, connection, None)
            for frame, pose in zip(*sweep, strict=True):
                sender.sendall(pyigtl.ImageMessage(frame[None], pose, "ras").pack())
            sender.shutdown(socket.SHUT_WR)
            served.result(60)
    (volume,) = received
    assert measure_error(volume) < 4
