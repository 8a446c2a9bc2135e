"""The executor on Ray: Tune runs the trials, and Train those with several workers."""
