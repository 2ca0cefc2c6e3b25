"""The command-line conventions of BIDS Apps, which come from argparse."""

from typing import Any

from bregma.cli.flags import FlagAwareCommand

_LEVELS = ("participant", "group")
_LIST_OPTIONS = ("--participant-label", "--session-label", "--session-id")


class BidsAppCommand(FlagAwareCommand):
    """Accepts `_` for `-` in option names, and several labels after one option."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        """Rewrite `args` so that each label has its own option, and parse them."""
        rewritten: list[str] = []
        list_option, is_after_level = None, False
        for index, argument in enumerate(args):
            if argument.startswith("-"):
                name, separator, value = argument.partition("=")
                name = name.replace("_", "-") if name.startswith("--") else name
                argument = name + separator + value
                # Before the level, a further word may be a positional argument.
                list_option = name if is_after_level and name in _LIST_OPTIONS else None
            elif list_option and rewritten[-1] != list_option:
                rewritten.append(list_option)
            is_after_level |= index >= 2 and argument in _LEVELS
            rewritten.append(argument)
        return super().parse_args(ctx, rewritten)
