import pytest
from typer.testing import CliRunner

from bregma import InputError
from bregma.cli.flags import format_flags
from bregma.cli.main import app


@pytest.mark.parametrize(
    ("message", "expected"),
    [
        ("Set `axes`", "Set --axes"),
        ('Set `axes="ras"` or `inverse=True`', "Set --axes ras or --inverse"),
        ("Set `format` and `onto`", "Set --from and --like"),
        ("`transform`, `force` and `fail`", "`transform`, `force` and `fail`"),
    ],
)
def test_format_flags_replaces_only_options_of_running_command(monkeypatch, message, expected):
    def raise_error(*_, **__):
        raise InputError(message)

    monkeypatch.setattr("bregma.commands.apply.run_apply", raise_error)
    result = CliRunner().invoke(app, ["apply", "a.mat", "a.nii", "-o", "b.nii"])
    assert result.output == f"Error: {expected}\n"
    assert format_flags(message) == message
