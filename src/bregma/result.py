"""The base class of results, which the public functions supply with a writer and a plotter."""

import copy
from os import PathLike
from typing import TYPE_CHECKING, Any, Protocol, Self

from bregma.errors import InputError
from bregma.verdict import Verdict

if TYPE_CHECKING:
    from PIL.Image import Image


class Presenter(Protocol):
    """Saves and draws one result, with the inputs from which it was computed."""

    def save_result(self, directory: str | PathLike[str], *, report: bool) -> dict[str, Any]:
        """Write the result directory, and return its summary."""

    def plot_result(self) -> "Image":
        """Draw the result under its verdict."""

    def render_html(self) -> str:
        """Return the verdict and the plot as an HTML fragment."""


class Result:
    """The result of an analysis. In a notebook it shows its verdict and its plot."""

    presenter: Presenter | None = None

    if TYPE_CHECKING:  # At run time a property would take the name of the subclasses' field.

        @property
        def verdict(self) -> Verdict:
            """The status and its reasons."""

    def save(self, directory: str | PathLike[str], *, report: bool = True) -> dict[str, Any]:
        """Write the files that the analysis's command writes, replacing an earlier result.

        Args:
            directory: The output directory, which is created if necessary.
            report: Whether to write report.html.

        Returns:
            The contents of summary.json.

        Raises:
            InputError: If a file that is not part of an earlier result would be overwritten, or
                the inputs derive from different patients' DICOM series.
            OSError: If writing fails, as on a full disk.
        """
        return self._get_presenter().save_result(directory, report=report)

    def plot(self) -> "Image":
        """Draw the verdict and the main figures, with faces hidden as in the report.

        Returns:
            A Pillow image, which a notebook displays and which has `show()` and `save(path)`.
            The patient's left is on the left.
        """
        return self._get_presenter().plot_result()

    def with_presenter(self, presenter: Presenter) -> Self:
        """Return a shallow copy that `presenter` saves and draws."""
        duplicate = copy.copy(self)
        object.__setattr__(duplicate, "presenter", presenter)
        return duplicate

    def _repr_html_(self) -> str | None:
        return self.presenter.render_html() if self.presenter else None

    def _get_presenter(self) -> Presenter:
        if self.presenter is None:
            raise InputError(
                f"this {type(self).__name__} has no record of its inputs: "
                "expected a result as a function of `bregma` returned it"
            )
        return self.presenter
