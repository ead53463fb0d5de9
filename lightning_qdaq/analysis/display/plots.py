"""Learning curves as a Matplotlib figure."""

from __future__ import annotations

from typing import Any

from matplotlib import get_backend, pyplot
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from lightning_qdaq.analysis.curves import GREY, Curves, spans_decades
from lightning_qdaq.analysis.values import shorten
from lightning_qdaq.errors import ArgumentError
from lightning_qdaq.text import printable

# Names and parameters are the user's text, in which a dollar sign starts no formula.
_LITERAL: dict[str, Any] = {"parse_math": False, "usetex": False}


class _ShownOnce(Figure):
    """A notebook shows a cell's value and then every open figure, so this one would come twice."""

    def _repr_mimebundle_(self, **options: object) -> None:
        if "inline" in get_backend():
            pyplot.close(self)


def plot_curves(data: Curves, ax: Axes | None) -> Figure:
    if ax is None:
        ax = pyplot.subplots(figsize=(7, 4.2), layout="constrained", FigureClass=_ShownOnce)[1]
    elif not isinstance(ax, Axes):
        raise ArgumentError(f"ax must be one Matplotlib Axes, not {type(ax).__name__}.")

    grey = [curve for curve in data.curves if curve.colour == GREY]
    for rank, curve in enumerate(data.curves):
        style: dict[str, Any] = {"color": curve.colour}
        if curve.colour == GREY:
            label = f"{len(grey):,} more" if curve is grey[0] else None
            style.update(label=label, linewidth=0.6, zorder=0.5)
        else:
            style.update(label=shorten(curve.label, 60), zorder=3 - rank / 100)
            low = [mean - std for mean, std in zip(curve.mean, curve.std, strict=True)]
            high = [mean + std for mean, std in zip(curve.mean, curve.std, strict=True)]
            ax.fill_between(curve.x, low, high, color=curve.colour, alpha=0.18, linewidth=0)
        ax.plot(curve.x, curve.mean, marker="o" if len(curve.x) == 1 else "", **style)

    if spans_decades(mean for curve in data.curves for mean in curve.mean):
        ax.set_yscale("log")
    ax.xaxis.set_major_locator(MaxNLocator("auto", integer=True, min_n_ticks=1))
    ax.set_xlabel(data.clock)
    ax.set_ylabel(printable(data.metric), **_LITERAL)
    ax.grid(alpha=0.3)
    for text in ax.legend(loc="best", fontsize="small").get_texts():
        text.set(**_LITERAL)
    figure = ax.figure.figure  # That of a subfigure is the whole figure; a figure's is itself.
    assert isinstance(figure, Figure)
    return figure
