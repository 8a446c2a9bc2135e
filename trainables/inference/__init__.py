"""Running a network without training it: scores, features and saved models."""
