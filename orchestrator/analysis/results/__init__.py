"""What each cell scored, and what follows for the model to use and the images to collect."""
