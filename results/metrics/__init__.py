"""A point's figures, computed from its stored requests."""
