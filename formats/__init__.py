"""Bytes to objects and back. Nothing here opens a file or a connection."""
