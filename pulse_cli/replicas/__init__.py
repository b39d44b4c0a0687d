"""Verified copies of a version, and the one follower and one publisher that work on any of them."""
