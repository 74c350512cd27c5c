"""Each page's commands and Python examples run, in order, in an empty folder that `scenes.py` furnishes.

A command must succeed, and print what the page shows under it, where `...` stands for any text. They run as
written, but for this:

- `mnist-mini` stands in for a dataset that would be downloaded, and such a run or a recipe stops after a few
  steps. The page's output is then compared without its figures.
- Runs are tracked in MLflow only on the page about that.
- A sweep's id is replaced with that of the sweep that the page made.
"""

import linecache
import re
from itertools import takewhile
from pathlib import Path

import pytest
import typer
from typer.testing import CliRunner

import mnistlab
from mnistlab.cli import app
from tests.conftest import Cli
from tests.docs.markdown import PAGES, Command, File, Script, code_spans, examples
from tests.docs.scenes import SCENES

# Examples that hold one of these patterns are not run here.
NOT_RUN = {
    r"^(pip|make|python3\.14 -m venv|source) ": "installs packages",
    r"^pytest ": "needs a GPU",
    r"--launcher slurm": "needs a cluster",
    r"^torchrun ": "tests/training/test_parallel.py starts ranks",
    r"^mnistlab ui": "serves until it is stopped; tests/tracking starts it",
    r"models:/m-\.\.\.": "needs a logged model's URI; tests/inference/test_export.py loads one",
    r"baselines/mlp\.json": "tests/repro/test_baselines.py runs these very lines",
    r"result\.zip$": "tests/repro/test_bundles.py runs these very lines",
    r"--csv grades\.csv": "tests/repro/test_grading.py runs this very line",
}
DOWNLOADED = ("mnist", "fashion-mnist", "cifar10", "cifar100")
ROOT = typer.main.get_command(app)
FEW_STEPS = "trainer.max_steps=3"
SWEEP_ID = r"sweep-[0-9a-f]{8}"
# Ids, dates, thread counts, and figures to one decimal: seconds, and probabilities from ONNX Runtime.
VARYING = rf"{SWEEP_ID}|\b[0-9a-f]{{12}}\b|\d\d-\d\d \d\d:\d\d|\(threads: .*?\)|\b\d+\.\d\b"
FIGURES = r"\b[0-9a-f]{64}\b|\d[\d.,]*"

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)


def is_run(example):
    return not any(re.search(pattern, example.text) for pattern in NOT_RUN)


def shrunk(words):
    """`config` reads no data, so it is left alone."""
    if words[0] == "config":
        return words
    small = ["mnist-mini" if word in DOWNLOADED else word for word in words]
    if any(word.startswith("experiment=") for word in words) and "--config-dir" not in words:
        small += ["dataset=mnist-mini"] * (not any(word.startswith("dataset=") for word in words))
    elif small == words or words[0] == "data":
        return small
    return [*small, FEW_STEPS]


def with_real_sweep(word):
    return re.sub(SWEEP_ID, lambda _: next(Path("runs/sweeps").glob("sweep-*")).name, word)


def shows(shown, printed, figures):
    varying = VARYING if figures else f"{VARYING}|{FIGURES}"
    shown, printed = (" ".join(re.sub(varying, "#", text).split()) for text in (shown, printed))
    return re.fullmatch(".*".join(map(re.escape, shown.split("..."))), printed)


def untracked(function):
    return lambda *words, **options: function(*words, "run.track=false", **options)


@each_page
@pytest.mark.extended
def test_the_examples_run(page, tmp_path, monkeypatch):
    if page.stem == "finetuning":
        pytest.skip("needs timm; tests/extended runs these very lines")
    monkeypatch.chdir(tmp_path)
    if page.stem != "tracking":
        for name in ("train", "run_sweep"):
            monkeypatch.setattr(mnistlab, name, untracked(getattr(mnistlab, name)))
    names, figures = SCENES.get(page.stem, dict)() or {}, True
    for example in filter(is_run, examples(page)):
        match example:
            case File(path, text):
                Path(path).parent.mkdir(parents=True, exist_ok=True)
                Path(path).write_text(text, encoding="utf-8")
            case Script(text):
                cell = f"<{page.name} {len(linecache.cache)}>"  # kept as a notebook keeps it
                linecache.cache[cell] = len(text), None, text.splitlines(keepends=True), cell
                exec(compile(text, cell, "exec"), names)
            case Command(text, shown):
                program, *words = map(with_real_sweep, example.words)
                assert program == "mnistlab", f"{text}: give the reason in NOT_RUN"
                if words[0] == "run":  # which takes over its process
                    Cli(tmp_path)("run", "--no-track", *words[1:])
                    continue
                figures &= shrunk(words) == words
                done = CliRunner().invoke(app, shrunk(words), env={"COLUMNS": "80"}, catch_exceptions=False)
                assert done.exit_code == 0, f"{text}\n{done.output}"
                assert not shown or shows(shown, done.stdout, figures), f"{text}\n{done.stdout}"


def subcommand(words):
    """The command that `words` start with, and the rest of them."""
    command = ROOT
    while words and words[0] in getattr(command, "commands", ()):
        command, words = command.commands[words[0]], words[1:]
    return command, words


@each_page
def test_the_commands_that_are_not_run_parse(page):
    for example in examples(page):
        if isinstance(example, Command) and not is_run(example) and "mnistlab" in example.words:
            command, words = subcommand(example.words[example.words.index("mnistlab") + 1 :])
            assert not hasattr(command, "commands"), example.text
            command.make_context(command.name, words)


def options(command):
    """Its own, and those of the commands below it."""
    own = {name for each in command.params for name in (*each.opts, *each.secondary_opts)}
    return own.union({"--help"}, *map(options, getattr(command, "commands", {}).values()))


@each_page
def test_the_options_named_in_the_text_exist(page):
    """Those after a command must be that command's, and a lone `--option` must be some command's."""
    for span in code_spans(page):
        command, rest = subcommand(span.removeprefix("mnistlab ").split())
        rest = takewhile(lambda word: not word.endswith(".py"), rest)  # what follows is the script's
        lone = span.startswith("--") and page.stem != "speed"  # that page names the benchmarks' options
        if command is not ROOT or span.startswith("mnistlab ") or lone:
            assert {word for word in rest if re.fullmatch(r"--?[a-zA-Z][\w-]*", word)} <= options(command), (
                span
            )


def test_no_example_is_excused_that_is_gone():
    texts = [example.text for page in PAGES for example in examples(page)]
    assert [pattern for pattern in NOT_RUN if not any(re.search(pattern, text) for text in texts)] == []
