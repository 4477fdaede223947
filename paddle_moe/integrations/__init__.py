"""Puts our layers into other libraries' models."""
