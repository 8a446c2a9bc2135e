"""What to run: study settings, splits, shapes, grids and trial ids, as pure functions on tables."""
