"""`fit`'s way to its best model: the study that it writes, and the steps that it spends time on."""
