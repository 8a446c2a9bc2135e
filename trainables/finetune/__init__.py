"""Training by gradient descent: the loop, one update, losses and the learning rate."""
