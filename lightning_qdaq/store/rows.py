"""Which trials form a row, and which rows some parameters stand for.

The race and the ranking both group trials by ``row_key``. The baseline, ``compare``, ``where`` and
the command line all find rows through ``matching``.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any, TypeVar

from lightning_qdaq.store.identity import Text, canonical, config_id, decode, encode
from lightning_qdaq.text import show_value

_Item = TypeVar("_Item")
_Params = Mapping[str, Any]


def row_key(encoded: _Params, over: Collection[str] = ()) -> str:
    """Return the key that all trials of one row share, given one trial's encoded parameters.

    Without ``over`` it is the id of the trial's configuration.
    """
    return config_id({name: value for name, value in encoded.items() if name not in over})


def part_key(encoded: _Params, names: Collection[str]) -> str:
    """Return a key for the values of ``names`` alone, such as a trial's fold or its group."""
    return canonical({name: value for name, value in encoded.items() if name in names})


def matching(
    wanted: _Params, items: Iterable[_Item], params_of: Callable[[_Item], _Params]
) -> list[_Item]:
    """Return the items whose parameters include ``wanted``.

    Values are compared by the strictest likeness that finds any item. So ``1`` finds ``1.0`` only
    if no item has ``1``, and a class may be given by its name.
    """
    candidates = [(item, params_of(item)) for item in items]
    for is_alike in (_is_same, _is_equal, _looks_alike):
        found = [item for item, params in candidates if _includes(params, wanted, is_alike)]
        if found:
            return found
    return []


def rows_with(
    wanted: _Params, items: Iterable[_Item], params_of: Callable[[_Item], _Params]
) -> list[_Item]:
    """Like ``matching``, but prefer the items that have no further parameters."""
    found = matching(wanted, items, params_of)
    exact = [item for item in found if len(params_of(item)) == len(wanted)]
    return exact or found


def is_typed_as(value: object, typed: str) -> bool:
    """Return whether ``typed`` is a way to write ``value`` on the command line."""
    if value is None:
        return typed.lower() in ("none", "null")
    if isinstance(value, bool):
        return typed.lower() == str(value).lower()
    if isinstance(value, int | float):
        try:
            number = float(typed)
        except ValueError:
            return False
        # Tables round a float to six digits.
        return number == value or (isinstance(value, float) and number == float(f"{value:.6g}"))
    if isinstance(value, str) and not isinstance(value, Text):
        return typed == value
    return typed.replace(" ", "") == show_value(value).replace(" ", "")


def _includes(params: _Params, wanted: _Params, is_alike: Callable[[Any, Any], bool]) -> bool:
    return all(name in params and is_alike(params[name], value) for name, value in wanted.items())


def _is_same(held: object, wanted: object) -> bool:
    return canonical(_encoded(held)) == canonical(_encoded(wanted))


def _is_equal(held: object, wanted: object) -> bool:
    return bool(_encoded(held) == _encoded(wanted))


def _looks_alike(held: object, wanted: object) -> bool:
    """A loaded sweep holds a class, a function or a dataclass as text."""
    if not (isinstance(held, Text) or isinstance(wanted, str)):
        # It may be a container of such texts.
        return repr(held) == repr(decode(_encoded(wanted)))
    return show_value(held) in (show_value(wanted), show_value(decode(_encoded(wanted))))


def _encoded(value: object) -> Any:
    try:
        return encode(value)
    except (TypeError, RecursionError):  # No sweep can hold it, so it matches nothing.
        return {"object": repr(value)}
