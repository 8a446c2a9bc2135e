"""What the commands and the Python functions do, from start to end. They log, but print no results."""
