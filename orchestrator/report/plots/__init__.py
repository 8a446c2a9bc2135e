"""Drawing, with matplotlib. Each function takes numbers and returns a figure, without a caption."""
