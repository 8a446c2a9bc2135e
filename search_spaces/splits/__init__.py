"""Which images train, validate and test. The photographer rule is in `holdout`."""
