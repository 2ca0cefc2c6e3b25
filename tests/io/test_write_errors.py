import errno

import numpy as np
import pytest

import bregma
from bregma import Affine, Mesh, Points
from support import make_oblique_grid, make_texture

resource = pytest.importorskip("resource")

OUTPUTS = {
    "nii nii.gz mgz mgh nrrd mha mnc": (bregma.write_image, make_texture(make_oblique_grid())),
    "mat tfm h5": (bregma.write_transform, Affine.rigid((1, 2, 3))),
    "tag fcsv json csv": (bregma.write_points, Points(np.eye(3))),
    "gii white": (bregma.write_mesh, Mesh(np.eye(3), np.array([[0, 1, 2]]))),
}


@pytest.mark.parametrize("fraction", [0.3, 0.99])
@pytest.mark.parametrize(
    ("suffix", "write", "item"),
    [(suffix, *output) for suffixes, output in OUTPUTS.items() for suffix in suffixes.split()],
)
def test_write_on_full_disk_names_file_and_keeps_previous(tmp_path, suffix, write, item, fraction):
    write(item, path := tmp_path / f"a.{suffix}")
    previous, limits = path.read_bytes(), resource.getrlimit(resource.RLIMIT_FSIZE)
    # A file size limit fails a write as a full disk does, but with EFBIG.
    resource.setrlimit(resource.RLIMIT_FSIZE, (int(len(previous) * fraction), limits[1]))
    try:
        with pytest.raises(OSError, match=f"a.{suffix}") as raised:
            write(item, path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert raised.value.errno == errno.EFBIG
    assert (list(tmp_path.iterdir()), path.read_bytes()) == ([path], previous)
