"""The entry point that Lightning calls in every Trainer of the environment, so it stays tiny."""

from __future__ import annotations

from typing import Any

from lightning_qdaq.trial import current_trial


def callbacks() -> list[Any]:
    """Return the callbacks that tie the Trainer under construction to its trial, if any."""
    if current_trial() is None:
        return []
    from lightning_qdaq.private.process_group import honour_strategy_timeouts
    from lightning_qdaq.private.trainer import given_loggers, under_construction
    from lightning_qdaq.runtime.lightning.trainer import adopt
    from lightning_qdaq.runtime.session import current_session

    session = current_session()
    if session is None:
        return []
    if session.context.world_size > 1:  # The trial may have imported another Lightning by now.
        honour_strategy_timeouts()
    trainer, has_folder = under_construction()
    return adopt(session, trainer, given_loggers(), default_folder=not has_folder)
