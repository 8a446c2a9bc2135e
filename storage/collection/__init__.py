"""Reading a collection: its annotations first, then a check of every image."""
