"""The launcher: what to run, in which order, and the record of what ran."""
