import struct

import numpy as np
import pyigtl
import pytest

from bregma import InputError, Volume
from bregma.io import igtl
from igtl_support import encode_sub_volume, parse_messages, split_message
from support import LPS, make_oblique_grid, make_texture

GRID = make_oblique_grid((6, 7, 8))
SCAN = Volume(make_texture(GRID).data.astype(np.int16), GRID)


@pytest.mark.parametrize(
    ("low", "high", "expected"),
    [
        (0, 200, np.uint8),
        (-5, 3000, np.int16),
        (0, 60_000, np.uint16),
        (-1, 70_000, np.float32),
        (0, 2**31 - 1, np.float64),
    ],
)
def test_encode_image_message_narrows_int32_exactly(low, high, expected):
    data = np.linspace(low, high, GRID.size).astype(np.int32).reshape(GRID.shape)
    (message,) = parse_messages(igtl.encode_image_message(Volume(data, GRID), "image"))
    assert message.image.dtype == expected
    assert message.world_coordinate_system == "ras"
    np.testing.assert_array_equal(message.image.T, data)


@pytest.mark.parametrize("header_version", [1, 2])
def test_decode_image_message_converts_lps_and_byte_order(header_version):
    message = pyigtl.ImageMessage(SCAN.data.T.byteswap(), LPS @ GRID.affine, "lps")
    message.header_version = header_version
    fields, body = split_message(message.pack())
    body = bytearray(body)
    struct.pack_into("B", body, 4 + 12 * (header_version - 1), 1)  # big endian
    volume = igtl.decode_image_message(fields, memoryview(body))
    assert volume.grid.matches(GRID)
    np.testing.assert_array_equal(volume.data, SCAN.data)


def test_add_message_assembles_sub_volumes():
    assembler = igtl.VolumeAssembler()
    boxes = np.s_[:, :, 5:], np.s_[:2, :, :6], np.s_[2:, :3, :5], np.s_[2:, 3:, :5]
    for scan in (SCAN, SCAN.with_data(SCAN.data + 1)):
        *pending, volume = (
            assembler.add_message(*split_message(encode_sub_volume(scan, box))) for box in boxes
        )
        assert pending == [None] * 3
        assert volume.grid.matches(GRID)
        np.testing.assert_array_equal(volume.data, scan.data)
    assembler.check_complete()


def test_add_message_never_mixes_geometries():
    assembler, other = igtl.VolumeAssembler(), Volume(SCAN.data, make_oblique_grid(GRID.shape, 2))
    for scan, box in ((SCAN, np.s_[:, :, :4]), (other, np.s_[:, :, 4:])):
        assert assembler.add_message(*split_message(encode_sub_volume(scan, box))) is None
    with pytest.raises(InputError, match="lack 168 of 336 voxels"):
        assembler.check_complete()


def test_add_message_refuses_sub_volume_out_of_bounds():
    message = bytearray(encode_sub_volume(SCAN, np.s_[:, :, :4]))
    struct.pack_into(">H", message, 58 + 64, 5)
    with pytest.raises(InputError, match=r"at \(0, 0, 5\) is not within"):
        igtl.VolumeAssembler().add_message(*split_message(bytes(message)))
