"""OpenIGTLink messages, built and parsed with pyigtl and not with Bregma's code."""

import struct
from io import BytesIO

import pyigtl
from pyigtl.messages import MessageBase


def split_message(message):
    """Return the header fields, without a checksum, and the body."""
    return MessageBase.parse_header(message[:58]) | {"crc": 0}, memoryview(message[58:])


def read_messages(stream):
    while header := stream.read(58):
        fields = MessageBase.parse_header(header)
        message = MessageBase.create_message(fields["message_type"])
        message.unpack(fields, stream.read(fields["body_size"]))
        yield message


def parse_messages(content):
    return list(read_messages(BytesIO(content)))


def encode_sub_volume(volume, box):
    """Return an IMAGE message with the geometry of `volume` and only the voxels in `box`."""
    whole = pyigtl.ImageMessage(volume.data.T, volume.grid.affine, "ras").pack()
    block, start = volume.data[box], [axis.start or 0 for axis in box]
    body = whole[58:118] + struct.pack(">6H", *start, *block.shape) + block.T.tobytes()
    return whole[:42] + struct.pack(">2Q", len(body), 0) + body
