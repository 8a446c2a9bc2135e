"""How one trial computes: models, inputs, the training loop, the SVM, remedies and metrics."""
