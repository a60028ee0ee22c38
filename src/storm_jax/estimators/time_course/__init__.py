"""Decay rates, and transcription over time, from harvests at known times after a stimulus."""
