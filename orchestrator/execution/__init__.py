"""Running what a plan lacks. `scheduler` decides what starts next, and what happens when a worker dies."""
