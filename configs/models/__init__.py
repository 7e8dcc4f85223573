"""A model's figures, and where they come from."""
