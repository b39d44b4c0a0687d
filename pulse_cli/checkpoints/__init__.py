"""Checkpoints as files of segments, wherever their bytes are: read, cast, hash and write them."""
