"""What a user asks of the augmentation."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any

from lightning_qdaq.checks import one_of, whole_number
from lightning_qdaq.datamodules.catalog import SIDE
from lightning_qdaq.errors import ArgumentError


# As a sweep's parameter, its module and its fields are part of a stored trial's id.
@dataclass(frozen=True)
class Recipe:
    """How training images are shifted, mirrored and cut. The defaults are ``"standard"``.

    >>> Recipe(translate=2, padding="reflect", flip="alternate")
    Recipe(translate=2, padding='reflect', flip='alternate', cutout=0)

    Args:
        translate: The most pixels that an image moves along each axis.
        padding: What fills the gap: ``"zeros"``, which is black, or ``"reflect"``.
        flip: ``"random"``, ``"none"``, or ``"alternate"``, which mirrors each image in every
            second epoch.
        cutout: The side of a square within the image that is zero after normalising.
    """

    translate: int = 4
    padding: str = "zeros"
    flip: str = "random"
    cutout: int = 0

    def __post_init__(self) -> None:
        for name, most in (("translate", SIDE - 1), ("cutout", SIDE)):
            pixels = whole_number(name, getattr(self, name), least=0)
            if pixels > most:
                raise ArgumentError(
                    f"{name} can be {most} at most, not {pixels}: the images have {SIDE} pixels "
                    "a side."
                )
            object.__setattr__(self, name, pixels)
        one_of("padding", self.padding, ("zeros", "reflect"))
        one_of("flip", self.flip, ("random", "alternate", "none"))


NAMED = {"standard": Recipe(), "none": Recipe(translate=0, flip="none")}
RESNET50 = "resnet50"


def checked_recipe(recipe: str | Recipe | Mapping[str, Any]) -> str | Recipe:
    """Return a known name as it is, and a mapping, as a sweep file gives it, as a ``Recipe``."""
    if isinstance(recipe, Mapping):
        known = [field.name for field in fields(Recipe)]
        unknown = [key for key in recipe if key not in known]
        if unknown:
            raise ArgumentError(
                f"A recipe has no setting {unknown[0]!r}. Its settings are {', '.join(known)}."
            )
        return Recipe(**recipe)
    if isinstance(recipe, Recipe) or (isinstance(recipe, str) and recipe in (*NAMED, RESNET50)):
        return recipe
    names = ", ".join(f'"{name}"' for name in (*NAMED, RESNET50))
    raise ArgumentError(f"There is no recipe {recipe!r}: pass Recipe(...) or one of {names}.")
