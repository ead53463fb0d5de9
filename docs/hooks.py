"""MkDocs hooks: fill in the reference from the code, and keep the site self-contained.

The pages hold no directive of a generator, so that they also read well as plain Markdown.
"""

from __future__ import annotations

import argparse
import os
import re
from pathlib import Path
from typing import Any

from mkdocs.exceptions import PluginError
from mkdocs.structure.files import File, Files
from mkdocs.structure.pages import Page
from pygments.formatters import HtmlFormatter

from lightning_qdaq.cli.arguments import build_parser

_ROOT = Path(__file__).parents[1]
_PUBLIC_NAME = re.compile(r"^- `(lightning_qdaq\.[\w.]+)`$", re.M)
# Users are handed these, so their constructors are not public.
_HANDED_OUT = {
    *("Trial", "SweepResults", "TrialResult", "Origin"),
    *("Verdict", "Summary", "Row", "PaperTable", "Cell", "Comparison", "TimeReport"),
}
# These pages stand at the top of the repository, where people look for them.
_TOP_PAGES = ("CHANGELOG.md", "CONTRIBUTING.md")
_OTHER_HOST = re.compile(
    r"<(?:script|link|img|iframe)\b[^>]*\b(?:src|href)=\"((?:https?:)?//.*?)\""
)


def on_files(files: Files, config: Any) -> Files:
    for name in _TOP_PAGES:
        text = (_ROOT / name).read_text("utf-8").replace("](docs/", "](")
        files.append(File.generated(config, name, content=text))
    colours = HtmlFormatter().get_style_defs(".highlight")
    files.append(File.generated(config, "pygments.css", content=colours))
    return files


def on_page_markdown(markdown: str, page: Page, **_: Any) -> str:
    if page.file.src_uri == "reference.md":
        return _PUBLIC_NAME.sub(lambda match: _directive(match[1]), markdown)
    if page.file.src_uri == "command-line.md":
        return "\n".join([markdown, *map(_section, _commands().items())])
    return markdown.replace("](../", "](")


def on_post_page(output: str, page: Page, **_: Any) -> str:
    if found := _OTHER_HOST.search(output):
        raise PluginError(f"{page.file.src_uri} loads {found[1]}. Put a copy in docs/ instead.")
    if page.file.src_uri == "reference.md" and "<blockquote>" in output:
        raise PluginError("A docstring's example shows as a quotation. Put it under `Example:`.")
    return output


def _directive(path: str) -> str:
    is_constructed = path.rpartition(".")[2] not in _HANDED_OUT
    return f"::: {path}\n    options: {{merge_init_into_class: {is_constructed}}}\n"


def _commands() -> dict[str, argparse.ArgumentParser]:
    # argparse has no public way to list a parser's subcommands.
    (action,) = (action for action in build_parser()._actions if action.choices)  # noqa: SLF001
    return dict(action.choices)


def _section(command: tuple[str, argparse.ArgumentParser]) -> str:
    name, parser = command
    os.environ.update(COLUMNS="80", NO_COLOR="1")  # Not those of the terminal that builds the site.
    return f"### `qdaq {name}`\n\n```text\n{parser.format_help()}```\n"
