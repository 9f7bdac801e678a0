"""Checks every image and video transformer pipeline of diffusers, with tiny seeded weights, against reference S²."""
