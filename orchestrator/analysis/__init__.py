"""From stored scores to numbers: accuracies, intervals, trust and the forecast. No prose, and no drawing."""
