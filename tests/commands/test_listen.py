import socket
import subprocess

import numpy as np
import pyigtl
import pytest

from bregma import Affine, Grid, Volume, read_image, write_image
from bregma.commands.intraop import run_intraop
from bregma.simulation.sweep import Surgery, simulate_sweep
from cluster_support import start_module
from igtl_support import read_messages
from support import LPS


@pytest.fixture(scope="module")
def scan_paths(head, t1, tmp_path_factory):
    directory = tmp_path_factory.mktemp("scans")
    sweep = simulate_sweep(
        t1, head.brain, head.tumour, Surgery(5, Affine.rigid((1, 2, 0), (2, 0, 1)))
    )
    write_image(t1, directory / "mri.nii")
    # Multiples of 1/256 mm are exact in float32, so a file and a message give the same grid.
    grid = sweep.ultrasound.grid
    exact_grid = Grid(grid.shape, np.rint(grid.affine * 256) / 256)
    write_image(Volume(sweep.ultrasound.data, exact_grid), directory / "sweep.nii")
    return directory / "mri.nii", directory / "sweep.nii"


@pytest.fixture(scope="module")
def server(scan_paths, tmp_path_factory):
    """Yield the address and output directory of a `bregma intraop --listen` subprocess."""
    output_directory = tmp_path_factory.mktemp("sweeps")
    options = ["--listen", "--port", 0, "-o", output_directory, "--no-report", "--no-synthesis"]
    with start_module(
        "bregma", "-q", "intraop", scan_paths[0], *options, stderr=subprocess.PIPE
    ) as process:
        lines = (line.decode().strip() for line in process.stderr)
        host, port = next(line for line in lines if "Listening" in line).split()[-1].split(":")
        assert host == "127.0.0.1"
        yield (host, int(port)), output_directory


def pack_image_message(volume, pose=np.eye(4), axes="ras"):  # noqa: B008
    affine = pose @ volume.grid.affine
    return pyigtl.ImageMessage(volume.data.T, affine, axes, device_name="sweep").pack()


def generate_replies(address, *messages):
    """Send `messages`, close the write side, and yield the server's replies.

    Blank images are omitted; test_replies.py covers them.
    """
    with socket.create_connection(address, 120) as connection, connection.makefile("rb") as stream:
        connection.sendall(b"".join(messages))
        connection.shutdown(socket.SHUT_WR)
        messages = read_messages(stream)
        yield from (m for m in messages if m.message_type != "IMAGE" or m.image.any())


def test_intraop_listen_survives_invalid_messages_and_matches_file_result(
    scan_paths, server, tmp_path
):
    address, output_directory = server
    sweep = read_image(scan_paths[1])
    valid_message = pack_image_message(sweep, LPS, "lps")
    for message, cause in (
        (valid_message[:30], "cut off"),
        (valid_message[:-9], "cut off"),
        (b"hello " * 9 + b"all!", "not an OpenIGTLink message"),
        (valid_message[:42] + bytes([255] * 16), "larger than the limit"),
        (pack_image_message(sweep.crop_to_box(np.s_[:, :, 50:51])), "2D"),
    ):
        (reply,) = generate_replies(address, message)
        assert reply.string.startswith("error\n")
        assert cause in reply.string

    damaged, unrelated = (
        valid_message[:-1] + bytes([valid_message[-1] ^ 1]),
        pyigtl.TransformMessage().pack(),
    )
    with socket.create_connection(address):  # An idle client must not block others.
        error_reply, verdict, image = generate_replies(address, damaged, unrelated, valid_message)
    summary = run_intraop(*scan_paths, tmp_path, synthesis=False, report=False)
    expected = read_image(tmp_path / "navigation/mri.nii.gz")
    assert "checksum" in error_reply.string
    assert verdict.string.splitlines() == [summary["verdict"], *summary["reasons"]]
    np.testing.assert_array_equal(image.image.T, expected.data)
    np.testing.assert_allclose(image.ijk_to_world_matrix, expected.grid.affine, atol=1e-4)
    assert list(output_directory.glob("sweep-*/transform.nii.gz"))


def test_intraop_listen_sends_no_image_after_fail(scan_paths, server):
    rotation = Affine.rigid((0, 0, 120), centre=(sweep := read_image(scan_paths[1])).grid.centre)
    (verdict,) = generate_replies(server[0], pack_image_message(sweep, rotation.matrix))
    assert verdict.string.startswith("fail\n")
