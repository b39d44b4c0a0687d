"""A link on loopback that delays all bytes, and counts the round trips that follow one another."""

import contextlib
import queue
import socket
import threading
import time


class Link:
    """An answer is one trip deeper than the deepest answer that the client had when it asked.

    So requests that are sent together count once, on one connection or on several. TCP's handshake is not seen.
    """

    def __init__(self, port):
        self.port, self.round_trips = port, 0


class _Connection:
    def __init__(self, link, delay):
        self._link, self._delay, self._asked_at = link, delay, link.round_trips

    def carry(self, source, sink, is_answer):
        on_the_way = queue.SimpleQueue()
        _start(self._deliver, on_the_way, sink, is_answer)
        with contextlib.suppress(OSError):
            while data := source.recv(1 << 16):
                depth = self._asked_at + 1 if is_answer else self._link.round_trips
                on_the_way.put((time.monotonic() + self._delay, depth, data))
        on_the_way.put(None)

    def _deliver(self, on_the_way, sink, is_answer):
        with contextlib.suppress(OSError), sink:
            for due, depth, data in iter(on_the_way.get, None):
                time.sleep(max(due - time.monotonic(), 0))
                if is_answer:
                    self._link.round_trips = max(self._link.round_trips, depth)
                else:
                    self._asked_at = depth
                sink.sendall(data)
            sink.shutdown(socket.SHUT_RDWR)


def _start(work, *arguments):
    threading.Thread(target=work, args=arguments, daemon=True).start()


@contextlib.contextmanager
def link_to(port, round_trip_seconds):
    def accept():
        with contextlib.suppress(OSError):
            while True:
                client, server = listener.accept()[0], socket.create_connection(("127.0.0.1", port))
                for end in (client, server):
                    end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                connection = _Connection(link, round_trip_seconds / 2)
                _start(connection.carry, client, server, False)
                _start(connection.carry, server, client, True)

    with socket.create_server(("127.0.0.1", 0), backlog=128) as listener:
        link = Link(listener.getsockname()[1])
        _start(accept)
        try:
            yield link
        finally:
            with contextlib.suppress(OSError):
                listener.shutdown(socket.SHUT_RDWR)  # ends `accept`
