"""The workspace: its layout, the records in it, and checkpoints."""
