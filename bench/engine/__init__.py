"""Installing, starting, watching and stopping an engine."""
