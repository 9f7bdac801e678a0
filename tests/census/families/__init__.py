"""Each module defines `ENTRIES`, by pipeline class name. Their facts come from diffusers' source."""
