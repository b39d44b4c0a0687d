"""Patches between checkpoints: make, apply, describe and check them."""
