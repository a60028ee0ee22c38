"""The experiment as arrays: its cells, strata, sums and reference states."""
