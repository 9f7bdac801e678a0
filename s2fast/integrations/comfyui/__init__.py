"""The ComfyUI nodes. ComfyUI itself is imported only when a node runs."""
