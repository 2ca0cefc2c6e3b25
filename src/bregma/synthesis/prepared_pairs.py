"""The on-disk cache of registered or simulated training pairs."""

from pathlib import Path
from typing import get_args

import numpy as np

from bregma.geometry import Grid, Volume
from bregma.io.files import wrap_read_errors, write_atomically
from bregma.synthesis.pairs import TrainingPair
from bregma.types import Contrast
from bregma.ultrasound.normalisation import NormalisedUltrasound

PAIR_VERSION = 4


def write_pair(pair: TrainingPair, path: Path) -> None:
    """Write `pair` as an .npz file in float16."""
    image = pair.echoes.image
    volumes = {
        name: volume.data.astype(np.float16)
        for name, volume in [*pair.targets.items(), ("us", image)]
    }
    volumes["scan_hashes"] = np.array(pair.scan_hashes, str)
    with write_atomically(path) as temporary_path:
        np.savez(temporary_path, **volumes, affine=image.grid.affine, probe=pair.echoes.probe)  # type: ignore[arg-type]


def read_pair(path: Path, subject: str, *, simulated: bool) -> TrainingPair:
    """Read a file written by `write_pair`."""
    with wrap_read_errors(path, "a prepared pair"), np.load(path) as archive:
        grid = Grid(archive["us"].shape, archive["affine"])
        echoes = NormalisedUltrasound(
            Volume(archive["us"].astype(np.float32), grid), archive["probe"]
        )
        targets = {
            contrast: Volume(archive[contrast].astype(np.float32), grid)
            for contrast in get_args(Contrast)
            if contrast in archive
        }
        return TrainingPair(
            subject, echoes, targets, simulated, tuple(archive["scan_hashes"].tolist())
        )
