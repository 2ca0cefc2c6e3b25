"""Normative means and standard deviations of the features, accumulated one control at a time."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from itertools import chain, repeat
from typing import Any

import numpy as np

from bregma.compute import Array
from bregma.fcd.age_model import AGE_FIELDS, AgeModel
from bregma.fcd.features import SubjectFeatures

# Heuristic. Leave-one-out calibration uses one control fewer.
MIN_CONTROL_COUNT = 5
# Heuristic: how far an age model is extrapolated, as a fraction of the youngest and oldest age.
_EXTRAPOLATION_FRACTION = 0.1


@dataclass(frozen=True, eq=False)
class Norms:
    """A normative model of healthy cortex, from `read_norms`.

    Attributes:
        mean: The mean of each feature, or NaN where too few controls had it.
        sd: The corresponding standard deviations.
        control_strengths: For each method, the (controls, ranks) leave-one-out cluster strengths of
            the calibration controls.
        sources: Each control's metadata, including its hashes.
        ages: The lowest and the highest age of the controls in years, if known.
        age_model: The change of the features with age, if enough controls' ages were known.
        is_migrated: Whether the file predates the bundled network, so that the network's statistics
            and the threshold come from the bundled norms.
    """

    mean: SubjectFeatures
    sd: SubjectFeatures
    control_strengths: dict[str, Array]
    sources: list[dict[str, Any]]
    ages: tuple[float, float] | None = None
    age_model: AgeModel | None = None
    is_migrated: bool = False

    @property
    def supported_ages(self) -> tuple[float, float] | None:
        """The lowest and the highest age for which the norms hold, if known."""
        if self.ages is None or self.age_model is None:
            return self.ages
        youngest, oldest = self.ages
        return youngest * (1 - _EXTRAPOLATION_FRACTION), oldest * (1 + _EXTRAPOLATION_FRACTION)

    def adjust_to_age(self, age: float | None) -> "Norms":
        """Move the means along the age model.

        Args:
            age: An age in years, which is clipped to `supported_ages`.

        Returns:
            Norms without an age model. They are otherwise unchanged if `age` is None.
        """
        if age is None or self.age_model is None:
            return replace(self, age_model=None)
        age = float(np.clip(age, *(self.supported_ages or (age, age))))
        return replace(self, mean=self.age_model.predict_mean(self.mean, age), age_model=None)


@dataclass(frozen=True, eq=False)
class FeatureMoments:
    """Running counts, sums and sums of squares of each feature field, ignoring NaN.

    `age_totals` covers the subjects of known age: for "age" and each of `AGE_FIELDS`, the sum of
    the values and of their products with the age. "count" has the value 1.
    """

    totals: dict[str, Array]
    age_totals: dict[str, Array] = field(default_factory=dict)

    @classmethod
    def from_subjects(
        cls, subjects: Iterable[SubjectFeatures], ages: Iterable[float | None] = ()
    ) -> "FeatureMoments":
        """Accumulate `subjects` with their `ages`, holding one in memory at a time."""
        moments = cls({})
        for features, age in zip(subjects, chain(ages, repeat(None)), strict=False):
            moments = moments.add_subject(features, age=age)
        return moments

    @property
    def subject_count(self) -> int:
        """The number of accumulated subjects."""
        return int(self.totals["scanner"][0, 0]) if self.totals else 0

    def add_subject(
        self, features: SubjectFeatures, weight: int = 1, age: float | None = None
    ) -> "FeatureMoments":
        """Return the moments with `features` added, or removed if `weight` is -1."""

        def compute_terms(values: Array) -> Array:
            filled = np.nan_to_num(values).astype(np.float64)
            return np.stack([np.isfinite(values), filled, filled**2])

        age_totals = self.age_totals
        if age is not None:
            terms = {name: getattr(features, name) for name in AGE_FIELDS} | {
                "age": age,
                "count": 1,
            }
            age_totals = {
                name: age_totals.get(name, 0)
                + np.multiply.outer((weight, weight * float(age)), np.nan_to_num(values))
                for name, values in terms.items()
            }
        return FeatureMoments(
            {
                name: self.totals.get(name, 0) + weight * compute_terms(values)
                for name, values in vars(features).items()
            },
            age_totals,
        )

    def compute_norms(self) -> Norms:
        """Return the means and standard deviations, without calibration strengths."""
        mean, sd = {}, {}
        for name, (count, total, squares) in self.totals.items():
            count = np.where(count >= MIN_CONTROL_COUNT - 1, count, np.nan)
            mean[name] = (total / count).astype(np.float32)
            sd[name] = np.sqrt(np.maximum(squares - total**2 / count, 0) / (count - 1)).astype(
                np.float32
            )
        return Norms(
            SubjectFeatures(**mean), SubjectFeatures(**sd), {}, [], None, self._fit_age_model()
        )

    def _fit_age_model(self) -> AgeModel | None:
        count, age_sum = self.age_totals.get("count", (0, 0))
        if count < MIN_CONTROL_COUNT:
            return None
        mean_years = float(age_sum / count)
        centred = {
            name: products - mean_years * total
            for name, (total, products) in self.age_totals.items()
        }
        return AgeModel.from_moments(
            mean_years,
            float(centred["age"]),
            {name: centred[name].astype(np.float32) for name in AGE_FIELDS},
        )
