"""Side-by-side comparisons with the scripts that users would write. Not part of the installed package."""
