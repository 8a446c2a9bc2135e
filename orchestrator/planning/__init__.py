"""What would run: from a study and its collection to cells, trials and costs. Nothing here trains."""
