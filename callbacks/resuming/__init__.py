"""Resume a fit exactly from any checkpoint, with or without a sweep."""
