"""The subcommands of ``qdaq``, one module each."""
