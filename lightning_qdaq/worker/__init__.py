"""What runs below the launcher: the template, the keepers and the trials themselves."""
