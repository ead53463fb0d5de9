"""Small functions for training scripts, one file per subject."""
