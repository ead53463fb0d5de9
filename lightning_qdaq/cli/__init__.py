"""The ``qdaq`` command."""
