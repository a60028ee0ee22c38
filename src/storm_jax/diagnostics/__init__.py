"""What judges a fit: its statuses, the labels, the counts, and differences between groups."""
