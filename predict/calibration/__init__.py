"""The model's coefficients, how deployments share them, and how sure they are."""
