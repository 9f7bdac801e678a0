"""Replacements for single modules and functions inside blocks that have no fused forward.

A replacement for a module takes the module and the arguments of its forward, under the same names. It returns the
module's output, or None if it does not support the module or the arguments. `registry` lists them by module class.
"""
