"""An HTTP proxy on loopback that counts requests, and misbehaves on demand."""

import contextlib
import http.client
import http.server
import json
import re

from tests.support.servers import http_server


class Reply:
    def __init__(self, status, body="", **headers):
        self._status, self._headers = status, headers
        self._body = body if isinstance(body, bytes) else (body if isinstance(body, str) else json.dumps(body)).encode()

    def send(self, handler):
        handler.send_response_only(self._status)
        for name, value in {"Content_Length": len(self._body), "Connection": "close", **self._headers}.items():
            handler.send_header(name.replace("_", "-"), str(value))
        handler.end_headers()
        if handler.command != "HEAD":
            handler.wfile.write(self._body)


class Traffic:
    """`fault` picks for each request: None, a status, a Reply, "drop", "cut" (half the body) or "lose" (the answer)."""

    def __init__(self):
        self.fault = lambda method, path: None
        self.requests = []
        self.headers, self.body = {}, b""  # of the last request
        self.downloaded = 0


@contextlib.contextmanager
def proxy_to(port):
    traffic = Traffic()

    class Handler(http.server.BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"

        def relay(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            traffic.requests.append((self.command, self.path, self.headers.get("Range")))
            traffic.headers, traffic.body = self.headers, body
            fault, self.close_connection = traffic.fault(self.command, self.path), True
            if isinstance(fault, int):
                return self.send_error(fault)
            if isinstance(fault, Reply):
                return fault.send(self)
            if fault == "drop":
                return None
            headers = {name: value for name, value in self.headers.items() if name != "Expect"}
            with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port)) as upstream:
                upstream.request(self.command, re.sub("^http://[^/]*", "", self.path), body, headers)
                answer = upstream.getresponse()
                data = answer.read()
            if fault != "lose":
                self.answer(answer, data, len(data) // 2 if fault == "cut" else len(data))

        def answer(self, answer, data, size):
            self.send_response_only(answer.status)
            for name, value in answer.getheaders():
                if name.lower() not in ("transfer-encoding", "connection", "content-length"):
                    self.send_header(name, value)
            self.send_header("Content-Length", answer.getheader("Content-Length", str(len(data))))
            self.send_header("Connection", "close")
            self.end_headers()
            traffic.downloaded += size
            self.wfile.write(data[:size])

        do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = relay

    with http_server(Handler) as own_port:
        traffic.url = f"http://127.0.0.1:{own_port}"
        yield traffic
