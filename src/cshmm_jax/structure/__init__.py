"""Finding the tree: many rough trees through clusters of cells, and then their consensus."""
