"""Loads the model, checkpoints, LoRAs and input media that a command names."""
