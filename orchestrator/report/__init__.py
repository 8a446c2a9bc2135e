"""From numbers to one page. `sections` writes the prose and the tables, and `plots` draws."""
