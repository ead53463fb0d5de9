"""The folder that comes first on a trial's ``PYTHONPATH``."""
