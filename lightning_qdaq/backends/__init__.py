"""Where trials run: in processes on this machine, in the caller, or on a Ray cluster."""
