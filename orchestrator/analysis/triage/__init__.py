"""Which classes and which predictions can be trusted."""
