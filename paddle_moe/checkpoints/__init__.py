"""Reads the MoE blocks of Hugging Face checkpoints, and writes them back."""

from ._read import read_layer
from ._save import save_layers

__all__ = ["read_layer", "save_layers"]
