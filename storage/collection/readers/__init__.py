"""Readers: each turns one form of collection into the common table of `image`, `label` and `group`."""
