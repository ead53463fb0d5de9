"""Adapters to optional libraries."""
