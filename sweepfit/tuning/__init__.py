"""Tuning an engine: a campaign that chooses its deployments and levels from what it has measured."""
