"""The tree, the curves along it and the likelihood, and the summaries that they are fitted to."""
