"""Datasets drawn from a split: how many images each class gets, and which ones."""
