"""An address that refuses every connection."""

import atexit
import socket

_reserved = socket.socket()  # bound, so that no other program gets the port, and never listening
_reserved.bind(("127.0.0.1", 0))
atexit.register(_reserved.close)

DEAD_END = f"127.0.0.1:{_reserved.getsockname()[1]}"
