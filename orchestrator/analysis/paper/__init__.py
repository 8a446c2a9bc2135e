"""The questions, tables and published figures of the two papers."""
