"""The Parquet store, metrics, the audit and importers."""
