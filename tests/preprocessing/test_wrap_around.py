import numpy as np

from bregma.preprocessing.wrap_around import find_wrapped_points
from bregma.registration.pyramid import sample_mask_points
from bregma.simulation.artefacts import add_wrap_around


def test_find_wrapped_points_folded_or_cropped(head, t1):
    points, span = sample_mask_points(head.brain, 20_000), head.brain.find_bounding_box(2)[1]
    wrapped = find_wrapped_points(add_wrap_around(t1, 1, span.start, span.stop), points)
    assert len(wrapped) > 50
    assert np.abs(wrapped[:, 1] - points[:, 1].mean()).min() > 60
    assert not len(find_wrapped_points(t1.crop_to_box(np.s_[:, span, :]), points))
