"""Reading the pages: their examples, links and headings."""

import re
import shlex
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

from markdown_it import MarkdownIt

PROJECT = Path(__file__).parents[2]
PAGES = [PROJECT / "README.md", PROJECT / "CHANGELOG.md", *sorted(PROJECT.glob("docs/*.md"))]
LINKS = ("link_open", "image")
# In a block that is not marked as sh or console, only the lines that start like this are commands.
COMMAND = re.compile(r"(mnistlab|mlflow|torchrun|python|pytest|pip|make) ")


@dataclass(frozen=True)
class Command:
    text: str
    shown: str = ""  # the output that the page gives

    @property
    def words(self):
        return shlex.split(self.text, comments=True)


@dataclass(frozen=True)
class Script:
    text: str


@dataclass(frozen=True)
class File:
    """A YAML block whose first line is a comment with its path."""

    path: str
    text: str


def tokens(page):
    """Blocks, each followed by what it holds inline."""
    for block in MarkdownIt().enable("table").parse(page.read_text(encoding="utf-8")):
        yield block
        yield from block.children or []


def examples(page):
    for block in tokens(page):
        if block.type not in ("fence", "code_block"):
            continue
        text, lines = block.content, block.content.splitlines()
        if block.info == "python":
            yield Script(text)
        elif block.info == "yaml" and (named := re.fullmatch(r"# (\S+\.yaml)", lines[0])):
            yield File(named[1], text)
        elif block.info == "console":
            yield from (Command(*part.split("\n", 1)) for part in re.split(r"(?m)^\$ ", text)[1:])
        elif block.info == "sh":
            yield from (command for command in map(Command, lines) if command.words)
        else:
            yield from map(Command, filter(COMMAND.match, lines))


def code_spans(page):
    return [token.content for token in tokens(page) if token.type == "code_inline"]


def links(page):
    return [token.attrs.get("href") or token.attrs["src"] for token in tokens(page) if token.type in LINKS]


def anchors(page):
    """As GitHub makes them from the headings."""
    titles = [after.content for token, after in pairwise(tokens(page)) if token.type == "heading_open"]
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}
