"""Bind a report's renderer to a run's results, for `RunContext.commit` to call."""

from collections.abc import Callable
from pkgutil import resolve_name

from bregma.io.summary import Summary

ReportRenderer = Callable[[Summary], str]


def bind_report(
    renderer: Callable[..., str] | str, *arguments: object, enabled: bool
) -> ReportRenderer | None:
    """Return a function that calls `renderer(summary, *arguments)`, or None unless `enabled`.

    A renderer given as "module:function" is imported only when it is called, so that a run
    without a report does not load the template and image libraries.
    """

    def render_report(summary: Summary) -> str:
        render: Callable[..., str] = renderer if callable(renderer) else resolve_name(renderer)
        return render(summary, *arguments)

    return render_report if enabled else None
