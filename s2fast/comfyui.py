"""Exports the ComfyUI nodes, for a file or a package in ComfyUI's `custom_nodes`."""

from s2fast.integrations.comfyui.nodes import NODE_CLASS_MAPPINGS, NODE_DISPLAY_NAME_MAPPINGS

__all__ = ["NODE_CLASS_MAPPINGS", "NODE_DISPLAY_NAME_MAPPINGS"]
