"""Workloads, the load generator, engines and campaigns."""
