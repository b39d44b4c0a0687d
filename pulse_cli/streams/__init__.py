"""PULSESync: one model's history under a URL, and the folders that follow it."""
