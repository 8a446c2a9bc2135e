"""What is fitted to a finished trial: remedies for the tail, and calibration."""
