"""Intervals, and the laws that are fitted to errors."""
