"""Statistics on a fitted tree: gene tests, TF activity and comparisons."""
