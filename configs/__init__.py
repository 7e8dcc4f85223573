"""Shipped data and the typed loaders of input files."""
