"""From a model and a pile of images to features, scores and predictions."""
