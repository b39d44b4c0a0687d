"""The pulled folder on a local disk, its hooks, and the cache of such folders."""
