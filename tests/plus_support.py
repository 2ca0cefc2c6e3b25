"""Write PLUS sequence files, and cut a volume into tracked frames."""

import gzip
import zlib

import numpy as np

from bregma import Affine
from bregma.geometry import sample_volume


def write_sequence(path, frames, transforms, *, overrides=None, orientation="MF", compress=True):
    """Write uint8 `frames`. `transforms` maps a name such as ImageToReference to its matrices."""
    fields = {"UltrasoundImageOrientation": orientation}
    for index in range(len(frames)):
        prefix = f"Seq_Frame{index:04}_"
        fields[f"{prefix}ImageStatus"] = "OK"
        for name, matrices in transforms.items():
            fields[f"{prefix}{name}Transform"] = " ".join(f"{v:.9g}" for v in matrices[index].flat)
            fields[f"{prefix}{name}TransformStatus"] = "OK"
    fields |= overrides or {}
    sizes, pixels = " ".join(map(str, frames.shape[::-1])), frames.tobytes()
    if path.suffix == ".nrrd":
        header = f"NRRD0004\ndimension: 3\nsizes: {sizes}\ntype: uint8\nkinds: domain domain list\n"
        header += f"encoding: {'gzip' if compress else 'raw'}\n"
        header += "".join(f"{key}:={value}\n" for key, value in fields.items()) + "\n"
        pixels = gzip.compress(pixels, 1) if compress else pixels
    else:
        header = f"ObjectType = Image\nNDims = 3\nCompressedData = {compress}\nDimSize = {sizes}\n"
        header += "".join(f"{key} = {value}\n" for key, value in fields.items())
        header += "ElementType = MET_UCHAR\nElementDataFile = LOCAL\n"
        pixels = zlib.compress(pixels, 1) if compress else pixels
    path.write_bytes(header.encode() + pixels)
    return path


def sample_frames(volume, frame_count, frame_shape, *, noise=0.0, interpolation="linear", seed=0):
    """Return uint8 frames along the third axis, unevenly spaced and tilted, and their poses."""
    random, grid = np.random.default_rng(seed), volume.grid
    width, height = frame_shape
    pixel_mm = (np.array(grid.shape[:2]) * grid.spacing[:2] / frame_shape).max()
    axes = grid.affine[:3, :3] / grid.spacing
    offsets = np.cumsum(random.uniform(0.2, 1.8, frame_count))
    offsets = ((offsets - offsets[0]) / np.ptp(offsets) - 0.5) * grid.shape[2] * grid.spacing[2]
    pixels = np.stack([*np.meshgrid(np.arange(width), np.arange(height))], axis=-1)
    frames, poses = np.empty((frame_count, height, width), np.uint8), []
    for index, offset in enumerate(offsets):
        tilt = Affine.rigid(2 * np.sin(offset / np.array([9, 13, 17]))).matrix[:3, :3]
        steps = axes @ tilt * pixel_mm
        origin = grid.centre + offset * axes[:, 2] - steps @ ((width - 1) / 2, (height - 1) / 2, 0)
        poses.append(Affine.from_linear((0, 0, 0), steps, origin).matrix)
        values = sample_volume(volume, pixels @ steps[:, :2].T + origin, interpolation)
        if noise:
            values *= 1 + noise * random.standard_normal(values.shape, np.float32)
        frames[index] = np.clip(np.rint(values), 0, 255)
    return frames, np.array(poses)
