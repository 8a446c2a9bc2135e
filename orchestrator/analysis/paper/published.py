"""Published figures, to set beside a study's own.

Accuracies on eBird are from Van Horn and Perona, "The Devil is in the Tails" (2017), Tables 2 to 4.
Errors on ImageNet are from Goyal et al., "Accurate, Large Minibatch SGD" (2017).
"""

CLASSES = 1000

# (classes, images per class): accuracy
UNIFORM = {
    (10, 10): 55.6,
    (10, 100): 74.0,
    (10, 1000): 88.6,
    (10, 10000): 96.0,
    (100, 10): 40.0,
    (100, 100): 70.2,
    (100, 1000): 87.3,
    (1000, 10): 33.2,
    (1000, 100): 71.5,
}

# (head classes, head images, tail images): overall, head, tail, tail isolated, head isolated
HEAD_TAIL = {
    (10, 10, 10): (33.2, 24.7, 33.2, 33.4, 66.6),
    (10, 100, 10): (33.7, 61.3, 33.4, 34.2, 77.3),
    (10, 1000, 10): (34.8, 89.3, 34.2, 36.4, 91.3),
    (10, 10000, 10): (35.4, 94.7, 34.8, 37.8, 94.6),
    (10, 100, 100): (71.5, 55.7, 71.6, 71.8, 85.6),
    (10, 1000, 100): (71.4, 83.7, 71.3, 71.9, 92.3),
    (10, 10000, 100): (71.3, 94.0, 71.0, 72.6, 96.3),
    (100, 10, 10): (33.2, 25.8, 34.0, 35.0, 49.0),
    (100, 100, 10): (38.0, 68.9, 34.5, 40.5, 74.0),
    (100, 1000, 10): (43.4, 86.1, 38.6, 50.9, 86.8),
    (100, 100, 100): (71.5, 65.2, 72.2, 73.2, 81.6),
    (100, 1000, 100): (72.8, 84.9, 71.5, 75.3, 88.1),
}

# (head classes, top images, tail classes): overall, head, head isolated, head model, tail, tail isolated, tail model
POWER_LAW = {
    (10, 1000, 82): (54.9, 85.7, 88.7, 87.7, 51.2, 56.8, 53.0),
    (10, 10000, 343): (52.9, 89.7, 94.3, 92.6, 51.8, 53.6, 52.1),
    (100, 1000, 478): (50.8, 76.5, 79.7, 76.5, 45.4, 53.6, 46.1),
    (100, 10000, 2115): (51.4, 87.4, 89.4, 87.0, 49.7, 53.4, 53.0),
}

# (batch, warm-up): top-1 error of ResNet-50, and its standard deviation over five runs
LARGE_BATCH = {
    (256, "none"): (23.60, 0.12),
    (8192, "none"): (24.84, 0.37),
    (8192, "constant"): (25.88, 0.56),
    (8192, "gradual"): (23.74, 0.09),
}
