"""An existing program as the trial: its command line, its process and its results."""
