"""Improving a collection: doubtful labels, copies, what to label next, and the page to review them on."""
