"""Finding the images that share an origin, so that they stay on one side of every split. Start at `finding`."""
