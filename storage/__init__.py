"""Where bytes live: collections, the workspace, caches, checkpoints and MLflow."""
