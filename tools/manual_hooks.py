"""MkDocs hooks that replace each `<!-- generate: NAME -->` in the manual with generated text."""

import ast
import json
import re
from pathlib import Path

from typer.testing import CliRunner

from bregma.cli.main import COMMANDS, app

ROOT = Path(__file__).parents[1]


def read_text(path):
    return (ROOT / path).read_text("utf-8")


def format_verbatim(text):
    return f"```text\n{text.rstrip()}\n```"


def generate_readme():
    """Return the README without its title and its table of pages, which the navigation repeats."""
    body = read_text("README.md").partition("\n")[2].partition("\n## Manual")[0]
    return body.replace("](docs/", "](")


def generate_changelog():
    return read_text("CHANGELOG.md").partition("\n")[2]


def generate_licences():
    licences = sorted((ROOT / "src/bregma/data").glob("*.LICENSE.txt"))
    return "\n\n".join(
        f"## {path.name}\n\n{format_verbatim(read_text(path))}"
        for path in [ROOT / "NOTICE", *licences]
    )


def generate_commands():
    sections = []
    for arguments in [[], *([name] for name in COMMANDS)]:
        result = CliRunner().invoke(
            app, [*arguments, "--help"], prog_name="bregma", terminal_width=88
        )
        assert result.exit_code == 0, result.output
        sections += [" ".join(["## bregma", *arguments]), format_verbatim(result.output)]
    return "\n\n".join(sections)


def generate_api():
    """Return a mkdocstrings directive for each public name, functions first."""
    paths = {
        alias.name: f"bregma.{node.module}.{alias.name}"
        for node in ast.parse(read_text("src/bregma/__init__.pyi")).body
        if isinstance(node, ast.ImportFrom)
        for alias in node.names
    }
    sections = []
    for title, is_function in (("Functions", True), ("Types", False)):
        names = sorted(name for name in paths if name.islower() == is_function)
        sections += [f"## {title}", *(f"::: {paths[name]}" for name in names)]
    return "\n\n".join(sections)


def generate_summary_tables():
    schema = json.loads(read_text("docs/summary.schema.json"))

    def format_table(definition):
        rows = [
            f"| `{key}` | {value['description']} |"
            for key, value in definition["properties"].items()
        ]
        return "\n".join(["| Key | Holds |", "|---|---|", *rows])

    sections = [format_table(schema)]
    for definition in schema["$defs"].values():
        sections += [f"## {definition['title']}", format_table(definition)]
    return "\n\n".join(sections)


def on_page_markdown(markdown, **_):
    return re.sub(
        r"^<!-- generate: (\w+) -->$",
        lambda match: globals()[f"generate_{match[1]}"](),
        markdown,
        flags=re.MULTILINE,
    )
