"""Learning curves as a Matplotlib figure."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import Any

from matplotlib import get_backend, pyplot
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from lightning_qdaq.analysis.display.curves import GREY, Curve, Curves, spans_decades
from lightning_qdaq.analysis.values import shorten
from lightning_qdaq.errors import ArgumentError
from lightning_qdaq.text import printable

# Names and parameters are the user's text, in which a dollar sign starts no formula.
_LITERAL: dict[str, Any] = {"parse_math": False, "usetex": False}
_DASHES = ("-", "--", ":", "-.")
_PANELS_IN_A_ROW, _MOST_PANELS = 3, 120


class _ShownOnce(Figure):
    """A notebook shows a cell's value and then every open figure, so this one would come twice."""

    def _repr_mimebundle_(self, **options: object) -> None:
        if "inline" in get_backend():
            pyplot.close(self)


def plot_curves(panels: Sequence[Curves], ax: Axes | Iterable[Axes] | None) -> Figure:
    """Draw each of ``panels`` on axes of its own, by default those of a new figure."""
    axes = _new_axes(len(panels)) if ax is None else _given_axes(ax, len(panels))
    for data, own_axes in zip(panels, axes, strict=True):
        _draw_panel(data, own_axes)
    figure = axes[0].figure.figure  # That of a subfigure is the whole figure; a figure's is itself.
    assert isinstance(figure, Figure)
    return figure


def _new_axes(count: int) -> list[Axes]:
    if count > _MOST_PANELS:
        raise ArgumentError(
            f"That is {count:,} panels, and the limit is {_MOST_PANELS}. Pick some with where."
        )
    columns = 2 if count == 4 else min(count, _PANELS_IN_A_ROW)
    rows = math.ceil(count / columns)
    size = (7, 4.2) if count == 1 else (4.6 * columns, 3.5 * rows)
    figure = pyplot.figure(figsize=size, layout="constrained", FigureClass=_ShownOnce)
    return [figure.add_subplot(rows, columns, place + 1) for place in range(count)]


def _given_axes(ax: object, count: int) -> list[Axes]:
    axes: list[Any] = list(getattr(ax, "flat", ax)) if isinstance(ax, Iterable) else [ax]
    if len(axes) != count or not all(isinstance(each, Axes) for each in axes):
        wanted = "one Matplotlib Axes" if count == 1 else f"{count} Matplotlib Axes, one per panel"
        raise ArgumentError(f"ax must be {wanted}, not {type(ax).__name__}.")
    return axes


def _draw_panel(data: Curves, ax: Axes) -> None:
    grey = [curve for curve in data.curves if curve.colour == GREY]
    for rank, curve in enumerate(data.curves):
        if curve.colour == GREY:
            label = f"{len(grey):,} more" if curve is grey[0] else None
            _draw_line(curve, ax, label=label, linewidth=0.6, zorder=0.5)
            continue
        low = [mean - std for mean, std in zip(curve.mean, curve.std, strict=True)]
        high = [mean + std for mean, std in zip(curve.mean, curve.std, strict=True)]
        ax.fill_between(curve.x, low, high, color=curve.colour, alpha=0.18, linewidth=0)
        _draw_line(curve, ax, label=shorten(curve.label, 60), zorder=3 - rank / 100)

    if spans_decades(mean for curve in data.curves for mean in curve.mean):
        ax.set_yscale("log")
    ax.xaxis.set_major_locator(MaxNLocator("auto", integer=True, min_n_ticks=1))
    ax.set_title(data.title, **_LITERAL)
    ax.set_xlabel(data.clock)
    ax.set_ylabel(printable(data.metric), **_LITERAL)
    ax.grid(alpha=0.3)
    if data.curves:
        for text in ax.legend(loc="best", fontsize="small").get_texts():
            text.set(**_LITERAL)


def _draw_line(curve: Curve, ax: Axes, **style: Any) -> None:
    marker = "o" if len(curve.x) == 1 else ""
    dashes = _DASHES[curve.dashes % len(_DASHES)]
    ax.plot(curve.x, curve.mean, color=curve.colour, linestyle=dashes, marker=marker, **style)
