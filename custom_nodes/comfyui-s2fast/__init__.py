"""The S²-Guidance nodes. Their code is in the s2fast package, which must be installed in ComfyUI's Python."""

from s2fast.comfyui import NODE_CLASS_MAPPINGS, NODE_DISPLAY_NAME_MAPPINGS

__all__ = ["NODE_CLASS_MAPPINGS", "NODE_DISPLAY_NAME_MAPPINGS"]
