import gzip

import numpy as np
import pytest

from bregma import InputError
from bregma.cortex.reconstruction_file import read_reconstruction
from fuzz import write_reconstruction_seeds


def read_altered_archive(directory, alter, save=np.savez):
    _, archive, _ = write_reconstruction_seeds(directory)
    with np.load(archive) as stored:
        arrays = {name: alter(array) for name, array in stored.items()}
    save(archive, **arrays)
    (path := directory / "altered.npz.gz").write_bytes(gzip.compress(archive.read_bytes()))
    return read_reconstruction(path)


def test_read_reconstruction_rejects_missing_vertex_values(tmp_path):
    with pytest.raises(InputError, match=r"altered.*12 vertices in lh\.channels, received 3"):
        read_altered_archive(tmp_path, lambda array: array[:3] if array.shape == (12, 5) else array)


def test_read_reconstruction_rejects_compressed_members(tmp_path):
    with pytest.raises(InputError, match="not compressed"):
        read_altered_archive(tmp_path, np.asarray, np.savez_compressed)
