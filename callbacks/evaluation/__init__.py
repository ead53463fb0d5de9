"""Evaluation on several ranks with the results of one process."""
