"""Stores of named, immutable objects: a folder, S3, GCS, SSH, HTTP, or any other of fsspec's."""
