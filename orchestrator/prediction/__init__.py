"""From a model and unlabelled images to features, scores and predictions."""
