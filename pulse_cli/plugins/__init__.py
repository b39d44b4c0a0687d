"""Thin adapters for other frameworks. Each is imported only where its framework asks for it."""
