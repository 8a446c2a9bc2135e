"""Predictions in the formats that camera-trap tools open."""
