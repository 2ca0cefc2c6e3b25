"""A linear model of how the healthy features change with age."""

from dataclasses import dataclass, replace

import numpy as np

from bregma.compute import Array
from bregma.fcd.features import SubjectFeatures, smooth_vertex_values

AGE_FIELDS = ("signs", "pattern", "scanner")
# These are heuristic. The penalty equals the information in 20 controls with an SD of 10 years, so
# a small or narrow cohort gets almost no slope.
_RIDGE_PENALTY = 2000.0
_SLOPE_SIGMA_MM = 10.0


@dataclass(frozen=True, eq=False)
class AgeModel:
    """The change per year of each field in `AGE_FIELDS`, about the controls' mean age."""

    mean_years: float
    slopes: dict[str, Array]

    @classmethod
    def from_moments(
        cls, mean_years: float, age_squares: float, products: dict[str, Array]
    ) -> "AgeModel":
        """Fit ridge regressions, from the centred sums of squared ages and of age times feature."""
        slopes = {
            name: values / (age_squares + _RIDGE_PENALTY) for name, values in products.items()
        }
        # One vertex's slope is mostly noise, and ageing affects whole regions.
        return cls(
            mean_years,
            {
                name: slope if name == "scanner" else smooth_vertex_values(slope, _SLOPE_SIGMA_MM)
                for name, slope in slopes.items()
            },
        )

    def predict_mean(self, mean: SubjectFeatures, age: float) -> SubjectFeatures:
        """Return the controls' `mean` as it is expected at `age` years."""
        years = np.float32(age - self.mean_years)
        return replace(
            mean,
            **{name: getattr(mean, name) + years * slope for name, slope in self.slopes.items()},
        )
