"""What a call is to run: its options, its space of parameters and its baselines."""
