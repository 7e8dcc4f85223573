"""A serving fleet's own metrics as points: one for each window of each replica. docs/production.md describes it."""
