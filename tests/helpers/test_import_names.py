import sys
from importlib import import_module

import pytest

from tests.processes import in_process

PARENTS = {
    "Timer": "Callback",
    "ExperimentSetup": "Callback",
    "CIFARDataModule": "LightningDataModule",
}


@pytest.mark.parametrize("ours_first", [True, False])
def test_components_belong_to_both_names_whichever_is_imported_first(ours_first):
    def run():
        if not ours_first:
            import_module("pytorch_lightning")
        ours = {name: getattr(import_module("lightning_qdaq"), name) for name in PARENTS}
        assert ("pytorch_lightning" not in sys.modules) == ours_first
        return [
            issubclass(ours[name], getattr(import_module(package), parent))
            for package in ("lightning.pytorch", "pytorch_lightning")
            for name, parent in PARENTS.items()
        ]

    assert in_process(run) == [True] * 6
