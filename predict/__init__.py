"""Memory, step time, queueing and sizing, as pure functions."""
