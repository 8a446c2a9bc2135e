"""The report's sections. Each takes numbers from `analysis`, and yields blocks of text, tables and figures."""
