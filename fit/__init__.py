"""Points in, calibration out."""
