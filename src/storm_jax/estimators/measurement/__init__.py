"""The measurement model: how a molecule comes to read as labeled, by gene and by sample."""
