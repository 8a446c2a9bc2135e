"""The study file: its keys, how its YAML is read and checked, and how its grids are expanded."""
