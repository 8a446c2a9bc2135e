"""What a network is fed: the order of an epoch, augmentation, and batches."""
