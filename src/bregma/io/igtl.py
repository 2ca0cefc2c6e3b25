"""OpenIGTLink messages over a socket, packed and unpacked by pyigtl.

pyigtl's connection classes are not used: they verify no checksum, set no size limit and do not
detect a disconnection.
"""

import socket
import struct
from contextlib import suppress
from math import prod
from typing import Any

import numpy as np
import pyigtl
from pyigtl.messages import CRC64, MessageBase

from bregma.compute import Array
from bregma.errors import InputError
from bregma.geometry import Grid, Volume
from bregma.io import voxels

MAX_MESSAGE_BYTES = 1_000_000_000
SOCKET_TIMEOUT_SECONDS = 10.0

_NAME_BYTES = 20
_MAX_TEXT_BYTES = 60_000  # A STRING message has a 16-bit length field.
# Version, components, scalar type, byte order, coordinates; size; geometry; sub-volume start, size.
_IMAGE_HEADER = struct.Struct(">H4B3H12f6H")
_SUB_VOLUME_BYTES = 12
_BIG_ENDIAN, _RAS = 1, 1


def encode_image_message(volume: Volume, name: str) -> bytes:
    """Return an IMAGE message, always in RAS, because 3D Slicer ignores the LPS flag."""
    data = voxels.reverse_axes(volume.data, _select_scalar_type(volume.data))
    message = pyigtl.ImageMessage(data, volume.grid.affine, "ras", device_name=truncate_name(name))
    return bytes(message.pack())


def truncate_name(name: str) -> str:
    """Return `name` as a device name, which holds 20 bytes of ASCII."""
    return name.encode("ascii", "replace").decode()[:_NAME_BYTES]


def _select_scalar_type(data: Array) -> np.dtype:
    """Return a type that holds `data` exactly. 3D Slicer misreads 32-bit integers as `long`."""
    if data.dtype.kind not in "iu" or data.dtype.itemsize < 4:
        return voxels.select_portable_dtype(data)
    dtype = voxels.select_smallest_dtype(data, (np.uint8, np.int16, np.uint16))
    fits_float32 = max(-int(data.min()), int(data.max())) <= 2**24
    return np.dtype(np.float32) if dtype.kind == "f" and fits_float32 else dtype


def encode_text_message(text: str, name: str) -> bytes:
    """Return a STRING message, with non-ASCII characters replaced."""
    ascii_text = text.encode("ascii", "replace").decode()[:_MAX_TEXT_BYTES]
    return bytes(pyigtl.StringMessage(ascii_text, device_name=name).pack())


def send_message(connection: socket.socket, message: bytes) -> None:
    """Send `message`. Unlike in `sendall`, the socket's timeout applies to each `send` call."""
    remaining = memoryview(message)
    try:
        while remaining:
            remaining = remaining[connection.send(remaining) :]
    except TimeoutError:
        connection.shutdown(socket.SHUT_RDWR)  # The peer would parse the next message as voxels.
        raise


def receive_message(connection: socket.socket) -> tuple[dict[str, Any], memoryview] | None:
    """Return the next message's header fields and body, or None once the peer has closed.

    The socket's timeout applies only within a message. After an InputError the stream is
    desynchronised and must be closed.
    """
    while True:
        with suppress(TimeoutError):  # An idle connection is not an error.
            if not connection.recv(1, socket.MSG_PEEK):
                return None
            break
    header = bytearray(_receive_exactly(connection, MessageBase.IGTL_HEADER_SIZE))
    if int.from_bytes(header[:2]) not in (1, 2, 3) or not header[2:14].isascii():
        raise InputError("this is not an OpenIGTLink message")
    header[14:34] = bytes(byte if byte < 128 else ord("?") for byte in header[14:34])
    fields = MessageBase.parse_header(header) | {"crc": int.from_bytes(header[-8:])}
    if fields["body_size"] > MAX_MESSAGE_BYTES:
        raise InputError(f"the message is larger than the limit of {MAX_MESSAGE_BYTES:,} bytes")
    return fields, _receive_exactly(connection, fields["body_size"])


class _UnparsedMessage(MessageBase):  # type: ignore[misc]
    """Lets pyigtl remove the extended header and metadata. Its ImageMessage has no sub-volumes."""

    def _unpack_content(self, content: bytes) -> None:
        self.content = content


class VolumeAssembler:
    """Collects one connection's IMAGE messages, each a whole volume or a sub-volume of one."""

    def __init__(self, *, allow_frames: bool = False) -> None:
        self._allow_frames = allow_frames  # A 2D frame is returned as a volume of one slice.
        self.is_lps = False
        self._pending_key: tuple[str, bytes] | None = None
        self._data = self._is_filled = np.empty(0)
        self._missing_count = 0

    def add_message(self, fields: dict[str, Any], body: memoryview) -> Volume | None:
        """Return the volume in RAS once all its voxels have arrived, and None until then.

        A sub-volume with another name or geometry, or an invalid message, discards the pending
        sub-volumes, so that two sweeps are never mixed.
        """
        pending_key, self._pending_key = self._pending_key, None
        content = _extract_content(fields, body)
        values = _IMAGE_HEADER.unpack_from(content)
        component_count, scalar_type, byte_order, coordinates = values[1:5]
        if component_count != 1:
            raise InputError("expected one component per voxel, received a colour image")
        shape, start, size = values[5:8], values[20:23], values[23:26]
        if not (self._allow_frames and shape[2] == 1 and min(shape[:2]) > 1):
            voxels.validate_volume_shape(shape)
        if min(size) < 1 or (np.add(start, size) > shape).any():
            raise InputError(f"the sub-volume of size {size} at {start} is not within {shape}")
        if scalar_type not in pyigtl.ImageMessage.scalar_types:
            raise InputError(f"the image has the unknown scalar type {scalar_type}")
        dtype = np.dtype(pyigtl.ImageMessage.scalar_types[scalar_type])
        if len(content) - _IMAGE_HEADER.size != prod(size) * dtype.itemsize:
            raise InputError(f"the message is not a whole image of size {size} and type {dtype}")
        if prod(shape) * dtype.itemsize > MAX_MESSAGE_BYTES:
            raise InputError(f"the image is larger than the limit of {MAX_MESSAGE_BYTES:,} bytes")
        self.is_lps = coordinates != _RAS
        geometry = np.reshape(values[8:20], (4, 3)).T  # three steps and the centre, as columns
        geometry = voxels.LPS_FLIP[:3, :3] @ geometry if self.is_lps else geometry
        grid = Grid.from_centre(shape, geometry[:, :3], geometry[:, 3])
        stored_type = dtype.newbyteorder(">" if byte_order == _BIG_ENDIAN else "<")
        block = np.frombuffer(content, stored_type, offset=_IMAGE_HEADER.size).reshape(size[::-1])
        if size == shape:
            return Volume(voxels.reverse_axes(block, dtype), grid)

        key = fields["device_name"], content[: _IMAGE_HEADER.size - _SUB_VOLUME_BYTES]
        if key != pending_key:
            self._data, self._is_filled = np.zeros(shape[::-1], dtype), np.zeros(shape[::-1], bool)
            self._missing_count = prod(shape)
        box = tuple(slice(a, a + n) for a, n in zip(start[::-1], size[::-1], strict=True))
        self._missing_count -= block.size - int(np.count_nonzero(self._is_filled[box]))
        self._data[box], self._is_filled[box] = block, True
        if self._missing_count:
            self._pending_key = key
            return None
        return Volume(voxels.reverse_axes(self._data), grid)

    def check_complete(self) -> None:
        """Raise InputError if only some sub-volumes of the last volume have arrived."""
        if self._pending_key is not None:
            raise InputError(
                f"the image is incomplete: its sub-volumes lack {self._missing_count:,} of "
                f"{self._data.size:,} voxels"
            )


def decode_image_message(fields: dict[str, Any], body: memoryview) -> Volume:
    """Return the complete volume of one IMAGE message, converted to RAS if it is in LPS."""
    if (volume := VolumeAssembler().add_message(fields, body)) is None:
        raise InputError("expected a whole image, received a sub-volume")
    return volume


def _extract_content(fields: dict[str, Any], body: memoryview) -> bytes:
    """Verify the checksum, and return the image header and the voxels."""
    stored = bytes(body)
    if fields["crc"] not in (0, CRC64(stored)):  # A sender may omit the checksum.
        raise InputError("the message is damaged: its checksum is wrong")
    message = _UnparsedMessage()
    try:
        message.unpack(fields, stored)
    except Exception as error:  # pyigtl propagates the exceptions of `struct`.
        raise InputError(f"the message is not a whole image ({error})") from error
    if len(message.content) < _IMAGE_HEADER.size:
        raise InputError("the message is not a whole image: it ends within the image header")
    return message.content


def _receive_exactly(connection: socket.socket, byte_count: int) -> memoryview:
    buffer, received_count = np.empty(byte_count, np.uint8).data, 0  # Pages are committed lazily.
    with suppress(TimeoutError):
        while received_count < byte_count and (
            chunk_size := connection.recv_into(buffer[received_count:])
        ):
            received_count += chunk_size
    if received_count < byte_count:
        raise InputError(f"the message is cut off after {received_count} of {byte_count} bytes")
    return buffer
