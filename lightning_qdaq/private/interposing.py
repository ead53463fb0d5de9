"""Stand in for methods of other people's objects, for a while."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any


class Interposer:
    """Wraps methods on single objects. While ``is_active()`` is false, calls pass straight on.

    As a context manager, it undoes its changes at the end of the block.
    """

    def __init__(self, is_active: Callable[[], bool] = lambda: True) -> None:
        self._is_active = is_active
        self._replaced: list[tuple[object, str, _StandIn, object]] = []
        self._is_undone = False

    def __enter__(self) -> Interposer:
        return self

    def __exit__(self, *exception: object) -> None:
        self.undo()

    def __reduce__(self) -> tuple[Any, ...]:
        return Interposer, ()  # The copy of an object has none of the stand-ins.

    def is_active(self) -> bool:
        return not self._is_undone and self._is_active()

    def around(self, owner: object, name: str, wrapper: Callable[..., Any]) -> None:
        """Have ``wrapper`` called in the method's place, with the method as first argument."""
        stand_in = _StandIn(self, getattr(owner, name), wrapper)
        self._replaced.append((owner, name, stand_in, vars(owner).get(name)))
        vars(owner)[name] = stand_in

    def before(self, owner: object, name: str, action: Callable[[], None]) -> None:
        """Call ``action`` before the method does its work."""

        def wrapper(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            action()
            return original(*args, **kwargs)

        self.around(owner, name, wrapper)

    def after(self, owner: object, name: str, action: Callable[[], None]) -> None:
        """Call ``action`` once the method has done its work."""

        def wrapper(original: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
            try:
                original(*args, **kwargs)
            except SystemExit as error:
                # Lightning's loops raise this as their last act, and perhaps on one rank only.
                if type(error).__name__ == "SIGTERMException":
                    action()
                raise
            action()

        self.around(owner, name, wrapper)

    def undo(self) -> None:
        """Put the methods back. One that another has wrapped since passes its calls on."""
        self._is_undone = True
        while self._replaced:
            owner, name, stand_in, previous = self._replaced.pop()
            if vars(owner).get(name) is not stand_in:
                continue
            del vars(owner)[name]
            if previous is not None:
                vars(owner)[name] = previous


class _StandIn:
    def __init__(
        self, interposer: Interposer, original: Callable[..., Any], wrapper: Callable[..., Any]
    ) -> None:
        self._interposer = interposer
        self._wrapper = wrapper
        self.__wrapped__ = original  # Lightning looks at the signatures and the code of hooks.

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self._interposer.is_active():
            return self._wrapper(self.__wrapped__, *args, **kwargs)
        return self.__wrapped__(*args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        # A spawned loader worker may be sent the whole Trainer. Its copy has the plain method.
        return _same, (self.__wrapped__,)


def _same(method: Callable[..., Any]) -> Callable[..., Any]:
    return method
