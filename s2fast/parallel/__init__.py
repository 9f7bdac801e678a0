"""Runs the passes of a step on several ranks."""
