"""What follows from the records: scores, their checkpoints, and seeds that are one run."""
