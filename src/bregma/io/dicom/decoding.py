"""Parse a DICOM file's bytes and decode its pixels."""

import re
import struct
from io import BytesIO

import numpy as np
from pydicom import Dataset, dcmread, uid
from pydicom.encaps import generate_frames
from pydicom.pixels.utils import pixel_dtype

from bregma.compute import Array

_JPEG_DECODERS = (
    dict.fromkeys(uid.JPEGTransferSyntaxes, "jpeg8_decode")
    | dict.fromkeys(uid.JPEGLSTransferSyntaxes, "jpegls_decode")
    | dict.fromkeys(uid.JPEG2000TransferSyntaxes, "jpeg2k_decode")
)


def parse_header(content: bytes) -> Dataset:
    """Return the attributes that precede the pixel data. The preamble is optional."""
    return dcmread(BytesIO(content), stop_before_pixels=True, force=True)


def decode_frames(content: bytes) -> Array:
    """Return the stored pixel values with shape (frames, rows, columns)."""
    dataset = dcmread(BytesIO(content), force=True)
    if "TransferSyntaxUID" not in dataset.file_meta:  # a bare data set has no meta information
        is_implicit, _ = dataset.original_encoding
        syntax = uid.ImplicitVRLittleEndian if is_implicit else uid.ExplicitVRLittleEndian
        dataset.file_meta.TransferSyntaxUID = syntax
    if decoder_name := _JPEG_DECODERS.get(dataset.file_meta.TransferSyntaxUID):
        frame_count = int(dataset.get("NumberOfFrames") or 1)
        frames = generate_frames(dataset.PixelData, number_of_frames=frame_count)
        return np.stack([_decode_jpeg(frame, dataset, decoder_name) for frame in frames])
    # Otherwise pydicom prefers GDCM, if it is installed, which can crash on a damaged stream.
    dataset.pixel_array_options(decoding_plugin="pydicom")
    pixels = dataset.pixel_array
    return pixels.reshape(-1, *pixels.shape[-2:])


def _decode_jpeg(frame: bytes, header: Dataset, decoder_name: str) -> Array:
    """Decode one frame of any JPEG family, with the sign and bit depth that `header` states."""
    import imagecodecs

    shape = header.Rows, header.Columns
    size_error = ValueError(f"expected a stream of {shape[1]} x {shape[0]} pixels")
    # OpenJPEG allocates the declared image before the output buffer is checked.
    if decoder_name == "jpeg2k_decode" and not re.search(
        b"(?s)\xff\x4f\xff\x51.{4}" + re.escape(struct.pack(">2I", *shape[::-1])), frame
    ):
        raise size_error
    # libjpeg fills the rest of a truncated scan without an error.
    if decoder_name == "jpeg8_decode" and frame.rfind(b"\xff\xd9") < frame.rfind(b"\xff\xda"):
        raise ValueError("the JPEG stream has no end-of-image marker")
    # Decoding into a buffer refuses a stream that declares a larger size.
    buffer = bytearray(header.Rows * header.Columns * 4)
    values = getattr(imagecodecs, decoder_name)(frame, out=buffer)
    if values.shape != shape:
        raise size_error
    dtype, unused_bits = pixel_dtype(header), header.BitsAllocated - header.BitsStored
    if not 0 <= unused_bits < header.BitsAllocated:
        raise ValueError(f"expected BitsStored of 1 to {header.BitsAllocated}")
    return np.asarray(values.astype(dtype) << unused_bits >> unused_bits)
