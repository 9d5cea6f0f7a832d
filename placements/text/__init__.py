"""Meshes and layouts as text, in both directions."""
