from dataclasses import replace

import numpy as np
import pytest

from bregma import read_norms
from bregma.fcd.norms import FeatureMoments


@pytest.fixture(scope="module")
def base():
    return replace(read_norms().mean, profiles=np.zeros(1), map18=np.zeros(1))


def test_adjust_to_age_recovers_a_linear_trend(base):
    """The trend is 0.1 a year. The subject without an age, and the removed one, must not count."""
    ages = [10, 10, 10, 50, 50, 50, 90, 90, 90]
    subjects = [replace(base, pattern=np.full_like(base.pattern, age / 10)) for age in ages]
    moments = FeatureMoments.from_subjects([*subjects, subjects[0], subjects[4]], [*ages, 70])
    norms = replace(moments.add_subject(subjects[0], -1, 70).compute_norms(), ages=(10, 90))
    means = [norms.adjust_to_age(age).mean.pattern.mean() for age in (None, 50, 80, 120)]
    slope = 0.1 * 9600 / (9600 + 2000)  # The ridge penalty shrinks it.
    assert means == pytest.approx([5, 5, 5 + 30 * slope, 5 + 49 * slope], abs=0.01)


def test_compute_norms_without_ages_has_no_age_model(base):
    norms = replace(FeatureMoments.from_subjects([base] * 5).compute_norms(), ages=(20, 50))
    assert (norms.age_model, norms.supported_ages) == (None, (20, 50))


def test_default_norms_expect_thinner_cortex_with_age():
    young, old = (read_norms().adjust_to_age(age).mean.scanner[2] for age in (20, 55))
    assert 0.01 < young - old < 0.4
