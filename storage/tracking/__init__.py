"""MLflow, which mirrors the workspace."""
