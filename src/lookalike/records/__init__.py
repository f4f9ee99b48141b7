"""Typed records that the store keeps as JSON. Standard library only, so that every layer can import them."""
