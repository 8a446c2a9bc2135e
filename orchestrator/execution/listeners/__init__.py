"""What follows a run's events: the progress display, `status`, and MLflow."""
