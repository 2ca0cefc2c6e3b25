import re
import shlex
from pathlib import Path

import pytest
from jsonschema import ValidationError
from typer.main import get_command

from bregma.cli.main import app
from bregma.data import DATA_DIRECTORY
from bregma.execution.workflow_specs import WORKFLOW_SPECS
from shapes import make_simple_head
from support import SUMMARY_VALIDATOR, make_oblique_grid, run_bregma, save_volumes

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_command_examples_parse(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "dataset").mkdir()
    commands = get_command(app).commands
    for line in re.findall(r"^bregma .*", page.read_text("utf-8").replace("\\\n", ""), re.M):
        _, name, *arguments = shlex.split(line, comments=True)
        commands[name].make_context(line, arguments)


def test_notice_lists_each_data_file():
    notice = (ROOT / "NOTICE").read_text("utf-8")
    paths = [p for p in DATA_DIRECTORY.iterdir() if p.suffix in (".npz", ".safetensors", ".txt")]
    assert [path.name for path in paths if f"data/{path.name}" not in notice] == []


def test_model_cards_list_each_network():
    cards = (ROOT / "docs/models.md").read_text("utf-8")
    assert [p.name for p in DATA_DIRECTORY.glob("*.safetensors") if p.name not in cards] == []


def test_summary_schema_describes_each_workflow():
    SUMMARY_VALIDATOR.check_schema(SUMMARY_VALIDATOR.schema)
    assert set(WORKFLOW_SPECS) <= set(SUMMARY_VALIDATOR.schema["$defs"])


def test_summary_schema_refuses_altered_summary(tmp_path):
    image = make_simple_head(make_oblique_grid((40, 40, 40), (5, 5, 5)))
    paths = save_volumes(tmp_path, image=image, mask=image.with_data(image.data > 0))
    _, summary = run_bregma("qc", *paths, "--no-report", "-o", tmp_path / "out")
    for change in (
        {"verdict": "good"},
        {"measures": {"masks": 1}},
        {"inputs": {"image": {"path": "image.nii.gz"}}},
        {"files": {"report.html": "0"}},
    ):
        with pytest.raises(ValidationError):
            SUMMARY_VALIDATOR.validate(summary | change)
