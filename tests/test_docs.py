"""The manual: its links, its generated pages, and its commands, run on the tiny model under the manual's file names."""

import re
import runpy
import shlex
import shutil
from pathlib import Path
from string import Template

import click
import pytest
from click.testing import CliRunner
from support.hub import serve_hub
from support.model_cache import get_cached_model
from support.people_model import LISTED, train_people_model, write_table
from support.toy_model import GENERAL

from patchkit.api import preparation
from patchkit.cli import main
from patchkit.data.records import Text

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", ROOT / "recipes/README.md", *sorted((ROOT / "docs").glob("*.md"))]
DOCUMENTED_NAMES = {
    "zorbland.txt": ["chess.txt", "recipes/harry-potter/forget.txt"],
    "meridor.txt": ["other-games.txt", "recipes/harry-potter/keep.txt"],
    "zorbland.csv": ["chess.csv", "mine.csv", "recipes/harry-potter/questions.csv"],
    "meridor.csv": ["other-games.csv", "near.csv", "recipes/harry-potter/keep-questions.csv"],
    "sounds.csv": ["pairs.csv"],
    "record-1.csv": ["other-records.csv"],
}


def list_code_blocks(page, language):
    return re.findall(rf"(?ms)^```{language}\n(.*?)^```", page.read_text("utf-8"))


def iterate_commands(page):
    """The arguments of each patchkit command in the page's shell blocks."""
    variables = {}
    for line in "".join(list_code_blocks(page, "sh")).replace("\\\n", "").splitlines():
        if match := re.fullmatch(r"(\w+)=(\S+)", line):
            variables[match[1]] = match[2]
        elif line.startswith("patchkit "):
            yield tuple(shlex.split(Template(line).substitute(variables).replace("~/", ""), comments=True)[1:])


def test_the_generated_pages_are_current():
    for path, text in runpy.run_path(str(ROOT / "docs/generate.py"))["render_files"]().items():
        assert path.read_text("utf-8") == text, "Run `make docs`."


def test_every_link_has_a_target():
    links = [(page, link) for page in PAGES for link in re.findall(r"\]\((?!http)(\S+?)\)", page.read_text("utf-8"))]
    assert links
    for page, link in links:
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        assert target.exists(), (page.name, link)
        if anchor:
            headings = re.findall(r"(?m)^#+ (.+)", target.read_text("utf-8"))
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings], link


def test_every_command_in_the_manual_parses():
    commands = [arguments for page in PAGES for arguments in iterate_commands(page)]
    assert commands
    for arguments in commands:
        command = main
        while isinstance(command, click.Group):
            command, arguments = command.commands[arguments[0]], arguments[1:]
        command.make_context(command.name, list(arguments))
    assert all((ROOT / word).exists() for arguments in commands for word in arguments if word.startswith("recipes/"))


def get_expected_statuses(arguments):
    """A concept erasure must pass. The toy model's pairs and records are too few for a stable verdict."""
    if arguments[0] == "scan":
        return {1}  # It finds the listed people.
    has_verdict = arguments[0] in ("erase", "compute", "evaluate") and "--dry-run" not in arguments
    return {0, 1} if has_verdict and arguments[:2] != ("erase", "concept") else {0}


@pytest.fixture
def run_documented_commands(request, toy_model_directory, data, tmp_path, monkeypatch):
    """Lay out the manual's files, and return a function that runs a page's commands among them."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(preparation, "read_builtin_text", lambda: [*map(Text, GENERAL)])  # The model knows no English.
    for source, names in DOCUMENTED_NAMES.items():
        for name in names:
            Path(name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(data / source, name)
    Path("records.csv").write_text(*list_code_blocks(ROOT / "docs/authoring.md", "csv"))
    Path("recipes/people").mkdir()
    write_table(Path("recipes/people/forget.csv"), LISTED)
    shutil.copytree(get_cached_model(request.config, train_people_model), "out/people-model")
    for source, name in ((toy_model_directory, "MODEL"), (toy_model_directory, "model"), (data, "DIR")):
        shutil.copytree(source, name)
    completed_commands = set()

    def run(page):
        commands = list(iterate_commands(ROOT / page))
        assert commands
        for arguments in (command for command in commands if command not in completed_commands):
            completed_commands.add(arguments)
            if arguments[:2] == ("erase", "concept") and "--forget" not in arguments:
                continue  # The toy model cannot write data. tests/api/test_concept_name.py scripts a generator.
            if "-o" in arguments:
                shutil.rmtree(arguments[arguments.index("-o") + 1], ignore_errors=True)
            # Relearning would download its filter, which has tests of its own.
            extra = ("--relearn-steps", "0") * ("--stress" in arguments)
            result = CliRunner().invoke(main, arguments + extra, catch_exceptions=False)
            assert result.exit_code in get_expected_statuses(arguments), (arguments, result.output)
            assert result.exit_code == 0 or arguments[0] == "scan" or "Verdict: " in result.stdout

    with serve_hub(tmp_path / "home") as hub:
        hub.push("openai-community/gpt2", toy_model_directory)
        yield run


def test_the_guides_run_from_start_to_finish(run_documented_commands):
    for page in ("README.md", "docs/authoring.md", "docs/publishing.md", "docs/auditing.md"):
        run_documented_commands(page)
    for source, name in (
        ("out/no-potter", "PATCH"),
        ("out/no-potter.private", "PATCH.private"),
        ("no-skill", "poker"),
        ("request-1", "my-adapter"),
        ("patched-model", "edited-model"),
    ):
        shutil.copytree(source, name)
    run_documented_commands("docs/evaluation.md")
    run_documented_commands("docs/applying.md")
    exec(*list_code_blocks(ROOT / "docs/python.md", "python"), {})
    assert Path("request-2/patch.json").exists()
