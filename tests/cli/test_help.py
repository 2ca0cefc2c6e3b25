import subprocess
import sys

from bregma.cli.main import COMMANDS


def test_help_lists_every_command_in_full_without_importing_the_engine():
    command = [sys.executable, "-X", "importtime", "-m", "bregma", "--help"]
    process = subprocess.run(command, capture_output=True, text=True, check=True)
    command_list = process.stdout.partition("Commands:")[2]
    assert all(f"\n  {name} " in command_list for name in COMMANDS)
    assert "..." not in command_list
    imported = {line.rpartition("|")[2].strip() for line in process.stderr.splitlines()}
    assert "typer" in imported
    assert not imported & {"numpy", "numba", "pydantic", "rich"}
