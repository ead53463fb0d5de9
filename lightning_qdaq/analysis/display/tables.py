"""One table of text, written for a terminal, a notebook, Markdown or LaTeX."""

from __future__ import annotations

import html
import re
import unicodedata
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass

from lightning_qdaq.text import printable

_GREEK = (
    "alpha beta gamma delta varepsilon zeta eta theta iota kappa lambda mu nu xi pi rho sigma tau "
    "upsilon varphi chi psi omega Gamma Delta Theta Lambda Xi Pi Sigma Phi Psi Omega"
)
_SIGNS = {
    **{
        unicodedata.lookup(
            f"GREEK {'CAPITAL' if name.istitle() else 'SMALL'} LETTER "
            + name.removeprefix("var").upper().replace("LAMBDA", "LAMDA")
        ): name
        for name in _GREEK.split()
    },
    "±": "pm",
    "≤": "leq",
    "≥": "geq",
    "≈": "approx",
    "≠": "neq",
    "∞": "infty",
    "∈": "in",
    "∇": "nabla",
    "∂": "partial",
    "√": "surd",
    "⋅": "cdot",
    # As they come when a formula is pasted from a paper.
    "\N{GREEK LUNATE EPSILON SYMBOL}": "epsilon",
    "\N{GREEK PHI SYMBOL}": "phi",
    "\N{GREEK THETA SYMBOL}": "vartheta",
    "\N{SCRIPT SMALL L}": "ell",
    "\N{INCREMENT}": "Delta",
}
_LATEX = str.maketrans(
    {
        **{character: f"\\{character}" for character in "&%$#_{}"},
        # After the \\ that ends a row, a bracket or a star would be read as its argument.
        **{character: f"{{{character}}}" for character in "[]*"},
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        '"': r"\texttt{\char34}",
        "`": r"\textasciigrave{}",
        # pdfLaTeX stops at these in text, and they are common in the names of hyperparameters.
        "\N{MINUS SIGN}": "$-$",
        **{sign: f"$_{digit}$" for digit, sign in enumerate("₀₁₂₃₄₅₆₇₈₉")},
        **{sign: f"$\\{name}$" for sign, name in _SIGNS.items()},
    }
)
_BOOKTABS = (r"\toprule", r"\midrule", r"\bottomrule")
# An underscore inside a word has no meaning in Markdown, and metrics' names are full of them.
_MARKDOWN = re.compile(r"[\\`*\[\]|~$@]|(?<![^\W_])_|_(?![^\W_])|:(?=//)|(?<=www)\.")


def _latex(text: str) -> str:
    """Escape text for LaTeX. Braces keep two hyphens, quotes or commas apart."""
    return re.sub(r"([-',])(?=\1)", r"\1{}", printable(text).translate(_LATEX))


def _markdown(text: str) -> str:
    return html.escape(_MARKDOWN.sub(r"\\\g<0>", printable(text)), quote=False)


def _html(text: str) -> str:
    return html.escape(printable(text))


@dataclass(frozen=True)
class Table:
    """Cells of plain text, which every format shows as they are.

    Attributes:
        right: The indices of the columns that are aligned to the right.
        notes: Lines that stand below the table.
        bold: The row and column of each cell that Markdown and LaTeX set in bold.
        lead: Lines that stand above the table. In Markdown and LaTeX they are the first notes.
    """

    headers: Sequence[str]
    rows: Sequence[Sequence[str]]
    right: Collection[int] = ()
    notes: Sequence[str] = ()
    bold: Collection[tuple[int, int]] = ()
    lead: Sequence[str] = ()

    def to_text(self) -> str:
        table = self._padded("simple", printable)
        return "\n".join([*map(printable, self.lead), table, *map(printable, self.notes)])

    def to_markdown(self) -> str:
        table = self._padded("pipe", _markdown, "**{}**")
        return "\n\n".join([table, *map(_markdown, (*self.lead, *self.notes))])

    def to_latex(self, *, booktabs: bool = False) -> str:
        def line(cells: Iterable[str]) -> str:
            return " & ".join(cells) + r" \\"

        columns = "".join(side[0] for side in self._sides())
        top, middle, bottom = _BOOKTABS if booktabs else [r"\hline"] * 3
        return "\n".join(
            [
                *(f"% {_latex(note)}" for note in (*self.lead, *self.notes)),
                rf"\begin{{tabular}}{{{columns}}}",
                top,
                line(map(_latex, self.headers)),
                middle,
                *map(line, self._cells(_latex, r"\textbf{{{}}}")),
                bottom,
                r"\end{tabular}",
            ]
        )

    def to_html(self) -> str:
        def line(tag: str, cells: Sequence[str]) -> str:
            inner = "".join(
                f'<{tag} style="text-align:{side}">{cell}</{tag}>'
                for cell, side in zip(cells, self._sides(), strict=True)
            )
            return f"<tr>{inner}</tr>\n"

        head = line("th", [_html(header) for header in self.headers])
        body = "".join(line("td", row) for row in self._cells(_html, "<b>{}</b>"))
        lead = "".join(f"<p>{_html(text)}</p>" for text in self.lead)
        notes = "".join(f"<p>{_html(note)}</p>" for note in self.notes)
        # The classes keep a notebook's MathJax from typesetting what stands between two dollars.
        return (
            '<div class="tex2jax_ignore mathjax_ignore">'
            f"{lead}<table><thead>{head}</thead><tbody>{body}</tbody></table>"
            f"{notes}</div>"
        )

    def _sides(self) -> list[str]:
        return ["right" if index in self.right else "left" for index in range(len(self.headers))]

    def _cells(self, escape: Callable[[str], str], bold: str) -> list[list[str]]:
        return [
            [
                bold.format(escape(cell)) if (row, column) in self.bold else escape(cell)
                for column, cell in enumerate(cells)
            ]
            for row, cells in enumerate(self.rows)
        ]

    def _padded(self, style: str, escape: Callable[[str], str], bold: str = "{}") -> str:
        from tabulate import tabulate

        return tabulate(
            self._cells(escape, bold),
            [escape(header) for header in self.headers],
            tablefmt=style,
            colalign=self._sides() if self.rows else None,
            disable_numparse=True,
        )
