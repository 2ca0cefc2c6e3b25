"""Show the Python parameters in library messages as the flags of the running command.

A library message puts a parameter in backticks: `axes` is shown as --axes, `axes="ras"` as
--axes ras and `force=True` as --force. Any other text in backticks is left unchanged.
"""

import re
from typing import Any

from typer.core import TyperCommand

_PARAMETER_PATTERN = re.compile(r"""`(\w+)(?:=["']?([^`"']+)["']?)?`""")
# The library parameters whose command-line option has another name.
_OPTION_BY_PARAMETER = {
    "onto": "like",
    "dilation": "dilate",
    "format": "from_format",
    "transform_format": "from_format",
}

# Not a context variable, because worker threads log messages too.
_flags: dict[str, str] = {}


class FlagAwareCommand(TyperCommand):
    """A command whose flags `format_flags` substitutes while it runs."""

    def invoke(self, ctx: Any) -> Any:
        """Run the command with the first long flag of each of its options registered."""
        for parameter in self.params:
            if long_flags := [flag for flag in parameter.opts if flag.startswith("--")]:
                _flags[str(parameter.name)] = long_flags[0]
        try:
            return super().invoke(ctx)
        finally:
            _flags.clear()


def format_flags(message: str) -> str:
    """Return `message` with each backticked parameter of the running command as its flag."""

    def format_flag(match: re.Match[str]) -> str:
        name, value = match.groups()
        flag = _flags.get(name) or _flags.get(_OPTION_BY_PARAMETER.get(name, ""))
        if flag is None or value == "False":
            return match[0]
        return flag if value in (None, "True") else f"{flag} {value}"

    return _PARAMETER_PATTERN.sub(format_flag, message)
