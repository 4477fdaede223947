"""Reads one MoE layer of a Hugging Face checkpoint into NumPy, for `MoELayer.from_pretrained`."""

from ._read import read_layer

__all__ = ["read_layer"]
