"""Rates without a steady state, from the states that cells were in when labeling began."""
