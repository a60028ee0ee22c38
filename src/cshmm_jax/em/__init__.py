"""Expectation-maximisation on a given tree. The cells enter only through `StateSums`."""
