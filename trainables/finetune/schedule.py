"""The learning rate, as a pure function of the iteration."""

import math

from search_spaces.config.training import Training


def learning_rate(training: Training, iteration: int, per_epoch: int) -> float:
    """Return the rate of an update, counted from 0 over the whole trial."""
    scaled = training.lr * training.batch_size / (training.reference_batch or training.batch_size)
    first_rate = 0.0 if training.warmup == "from_zero" else training.lr
    warms_up = training.warmup != "none" and scaled > first_rate
    warmup = training.warmup_epochs * per_epoch if warms_up else 0
    if iteration < warmup:
        climbed = 0 if training.warmup == "constant" else iteration / warmup
        return first_rate + climbed * (scaled - first_rate)
    schedule = training.schedule
    epochs_done = iteration // per_epoch
    if schedule.kind == "cosine":
        progress = (iteration - warmup) / (training.max_epochs * per_epoch - warmup)
        return scaled * (1 + math.cos(math.pi * progress)) / 2
    if schedule.kind == "constant":
        return scaled
    assert schedule.factor is not None, "settings are resolved before a trial starts"
    if schedule.kind == "step":
        return scaled * schedule.factor ** sum(epochs_done >= milestone for milestone in schedule.milestones)
    return scaled * schedule.factor ** (epochs_done // schedule.every)
