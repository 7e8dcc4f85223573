"""Other machines: through ssh, or rented with SkyPilot."""
