"""The records of a stream, and the routes through them."""
