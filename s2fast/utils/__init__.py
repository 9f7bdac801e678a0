"""Patching, call interception, argument traversal and file I/O. Nothing here depends on S²-Guidance."""
