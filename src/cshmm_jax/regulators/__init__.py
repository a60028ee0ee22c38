"""Which transcription factors act on each path, and from when."""
