"""What is computed once and shared by all trials: resized images and features. All of it can be rebuilt."""
