"""The files through which other processes talk to a launcher."""
