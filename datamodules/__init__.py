"""CIFAR as a Lightning data module and as a data set."""
