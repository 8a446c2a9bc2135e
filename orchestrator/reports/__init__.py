"""The report: finished cells are measured, compared, drawn, and put on one page."""
