import numpy as np
import pytest

from bregma.cortex.spherical_mapping import load_fsaverage5
from bregma.preprocessing.template import load_mni_template
from build_templates import MNI_LOADERS, read_fsaverage5


@pytest.mark.parametrize("kind", MNI_LOADERS)
def test_load_mni_template_equals_nilearn(kind):
    template, expected = load_mni_template(kind), MNI_LOADERS[kind](resolution=1)
    assert np.array_equal(template.grid.affine, expected.affine)
    assert np.array_equal(template.data, np.asarray(expected.dataobj))


@pytest.mark.parametrize("side", ["lh", "rh"])
@pytest.mark.parametrize("name", ["white", "sphere"])
def test_load_fsaverage5_equals_nilearn(name, side):
    np.testing.assert_equal(load_fsaverage5(name, side), read_fsaverage5(name, side))
