"""Inference servers that reload what a pull has staged."""
