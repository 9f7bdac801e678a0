"""Runs one transformer call: finds the blocks, drops them, reuses the prefix, and replays CUDA graphs."""
