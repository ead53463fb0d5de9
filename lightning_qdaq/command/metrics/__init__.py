"""Get a program's metrics: from what it prints, and from the files that it saves."""
