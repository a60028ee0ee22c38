"""Readers for the files that labeling pipelines write, one module for each kind of content."""
