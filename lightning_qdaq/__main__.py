"""``python -m lightning_qdaq``."""

import sys

from lightning_qdaq.cli.main import main

if __name__ == "__main__":
    sys.exit(main())
