"""Measure and size LLM serving. The public API is `sweepfit.api`; every other module is private."""

__version__ = "0.1.0"
