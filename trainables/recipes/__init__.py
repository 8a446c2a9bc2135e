"""Recipes: the parts of training that a method can replace. The built-in methods and a user's own are alike."""
