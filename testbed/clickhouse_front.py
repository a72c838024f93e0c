"""Serves the ClickHouse engine in `chdb` over as much of the HTTP interface as flowc uses.

Usage: clickhouse_front.py FOLDER PORT PASSWORD

After `LOSE words`, the next statement with those words is run, but answered with a timeout.
"""

import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, urlsplit

from chdb.session import Session

FOLDER, PORT, PASSWORD = sys.argv[1:]
HTTP_ONLY = {"query", "default_format", "wait_end_of_query"}

session = Session(FOLDER)
one_at_a_time = threading.Lock()
to_lose: list[str] = []


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def read_body(self) -> bytes:
        if length := self.headers.get("Content-Length"):
            return self.rfile.read(int(length))
        parts = []
        while size := int(self.rfile.readline(), 16):
            parts.append(self.rfile.read(size))
            self.rfile.readline()
        self.rfile.readline()
        return b"".join(parts)

    def answer(self, body: bytes) -> tuple[int, bytes]:
        if self.headers.get("X-ClickHouse-Key") != PASSWORD:
            return 403, b"Code: 516. DB::Exception: Authentication failed. (AUTHENTICATION_FAILED)"
        given = dict(parse_qsl(urlsplit(self.path).query))
        sql = f"{given.get('query', '')}\n{body.decode()}"
        if body.startswith(b"LOSE "):
            to_lose.append(body.decode().removeprefix("LOSE "))
            return 200, b""
        try:
            with one_at_a_time:
                for name in given.keys() - HTTP_ONLY:
                    session.query(f"SET {name} = '{given[name]}'")
                rows = session.query(sql, given.get("default_format", "TSV")).bytes()
                if to_lose and to_lose[0] in sql:
                    to_lose.pop(0)
                    return 500, b"Code: 209. DB::NetException: Timeout exceeded. (SOCKET_TIMEOUT)"
                return 200, rows
        except RuntimeError as error:
            return 500, str(error).encode()

    def do_POST(self) -> None:
        status, reply = self.answer(self.read_body())
        self.send_response(status)
        self.send_header("Content-Length", str(len(reply)))
        self.end_headers()
        self.wfile.write(reply)


ThreadingHTTPServer(("127.0.0.1", int(PORT)), Handler).serve_forever()
