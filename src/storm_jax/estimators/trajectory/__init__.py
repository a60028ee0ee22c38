"""A trajectory in hours: a time course whose times are estimated from the labels."""
