"""How one trial computes. Start at `trial`. The rule for early stopping is in `early_stopping`."""
