import shutil
import socket
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from pyigtl.messages import MessageBase

from bregma import InputError, Verdict
from bregma.commands.send import run_send
from bregma.execution.run_context import open_run
from support import make_oblique_grid, make_texture

SCAN = make_texture(make_oblique_grid((6, 7, 8)))


def write_result(output_directory, status):
    with open_run("intraop", output_directory, inputs={}, settings={}) as run:
        for name in ("mri", "simri", "change"):
            run.save(f"navigation/{name}.nii.gz", SCAN)
        run.commit(Verdict.from_reason(status, "Off by 3°."), {})
    return output_directory


def receive_sent_messages(source, **options):
    """Run `send` against a loopback server, and return each message and its body by name."""
    with socket.create_server(("127.0.0.1", 0)) as server, ThreadPoolExecutor() as pool:
        future = pool.submit(run_send, source, port=server.getsockname()[1], **options)
        server.settimeout(20)
        messages = {}
        with server.accept()[0] as connection, connection.makefile("rb") as stream:
            while header := stream.read(58):
                fields = MessageBase.parse_header(header)
                message = MessageBase.create_message(fields["message_type"])
                message.unpack(fields, body := stream.read(fields["body_size"]))
                messages[message.device_name] = message, body
        future.result()
    return messages


def test_run_send_delivers_verdict_and_image_geometry(tmp_path):
    messages = receive_sent_messages(write_result(tmp_path, "review"))
    assert list(messages) == ["verdict", "REVIEW_mri"]
    assert messages["verdict"][0].string.startswith("review\nOff by 3")
    image, body = messages["REVIEW_mri"]
    assert image.world_coordinate_system == "ras"
    np.testing.assert_array_equal(image.image.T, SCAN.data)
    np.testing.assert_allclose(image.ijk_to_world_matrix, SCAN.grid.affine, atol=1e-4)
    np.testing.assert_allclose(np.frombuffer(body, ">f4", 3, 48), SCAN.grid.centre, atol=1e-4)


def test_run_send_labels_requested_synthetic_images(tmp_path):
    assert list(receive_sent_messages(write_result(tmp_path, "pass"), synthetic=True))[1:] == [
        "bregma_mri",
        "SYNTHETIC_simri",
    ]


def test_run_send_after_fail_requires_force(tmp_path):
    with socket.socket() as unused_socket:
        unused_socket.bind(("127.0.0.1", 0))
        port = unused_socket.getsockname()[1]
        for source in (write_result(tmp_path, "fail"), tmp_path / "navigation/mri.nii.gz"):
            with pytest.raises(InputError, match="`force`"):
                run_send(source, port=port)
        with pytest.raises(InputError, match="Is an OpenIGTLink server listening"):
            run_send(tmp_path, port=port, force=True)
    assert "FAILED_mri" in receive_sent_messages(tmp_path, force=True)


def test_send_obeys_provenance_in_copied_file(tmp_path):
    original = write_result(tmp_path / "result", "fail") / "navigation/mri.nii.gz"
    copy = shutil.copy(original, tmp_path / "copy.nii.gz")
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        with pytest.raises(InputError, match="`force`"):
            run_send(copy, port=unused.getsockname()[1])
    messages = receive_sent_messages(copy, force=True)
    assert list(messages) == ["verdict", "FAILED_image"]
    assert messages["verdict"][0].string.startswith("fail\n")
