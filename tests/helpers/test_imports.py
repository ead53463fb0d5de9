import subprocess
import sys

SCRIPT = """
import sys
from lightning_qdaq import (
    clone_args, count_params, generate_run_base_dir, plot_samples, save_args, set_cuda_device,
    setup_logging,
)
set_cuda_device([0])
setup_logging()
save_args(clone_args({"lr": 1}), generate_run_base_dir("runs"))
print("torch" in sys.modules)
"""


def test_helpers_that_need_no_torch_do_not_import_it():
    assert subprocess.check_output([sys.executable, "-c", SCRIPT], text=True).strip() == "False"
