"""The dashboard's HTTP server. Off loopback it asks for a password made from the job's secret."""

import base64
import contextlib
import json
import socket
import socketserver
import threading
import time
from hmac import compare_digest
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler
from importlib import resources
from typing import Any, Self
from urllib.parse import urlsplit

from groupcomm.config.limits import HANDSHAKE_SECONDS
from groupcomm.dashboard.metrics import exposition
from groupcomm.driver.server import Driver
from groupcomm.errors import ConfigError, DriverUnavailable
from groupcomm.transport.addresses import Address, listening_address
from groupcomm.transport.descriptors import close_on_fork
from groupcomm.transport.messages.framing import readable

MAX_CONNECTIONS = 64
_TEXT = "text/plain"
_HOLD_SECONDS, _LOOK_SECONDS, _FAREWELL_SECONDS = 25.0, 0.25, 1.0
_FILES = {
    "/": ("page.html", "text/html"),
    "/page.css": ("page.css", "text/css"),
    "/page.js": ("page.js", "text/javascript"),
    **{f"/page.{p}.js": (f"page.{p}.js", "text/javascript") for p in ("text", "training", "tree")},
}
_HEADERS = {
    "Cache-Control": "no-store",
    "Content-Security-Policy": "default-src 'self'; img-src data:; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
}


class Dashboard(socketserver.ThreadingTCPServer):
    """Serves a driver's page, status and metrics on a thread, until its `with` block ends."""

    allow_reuse_address = daemon_threads = True
    request_queue_size = MAX_CONNECTIONS

    def __init__(self, driver: Driver, bind: str, *, insecure: bool = False) -> None:
        keys = driver._keys
        bind = f"127.0.0.1:{bind}" if bind.strip().isdecimal() else bind
        address = listening_address("the page", bind, allow_remote=bool(keys or insecure))
        self.driver, self.on_loopback = driver, address.is_loopback
        self.password = keys.page_password if keys and not self.on_loopback else None
        self.address_family = address.family
        self._connections: dict[socket.socket, None] = {}
        self.is_closing, self.awaiting_end = threading.Event(), set[threading.Event]()
        try:
            super().__init__(address, _Handler)
        except OSError as error:
            raise ConfigError(f"the page cannot listen on {address}: {error.strerror}") from error
        close_on_fork(self.socket)
        self.url = str(Address(address.host, self.server_address[1])).replace("tcp", "http", 1)
        driver._advertise_page(self.url)
        threading.Thread(target=self.serve_forever, name="groupcomm-page", daemon=True).start()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.is_closing.set()
        deadline = time.monotonic() + _FAREWELL_SECONDS
        for answered in list(self.awaiting_end):
            answered.wait(deadline - time.monotonic())
        self.shutdown()
        self.server_close()

    def process_request(self, request: Any, client_address: Any) -> None:
        """Serve a new connection. Past the limit, close the oldest, so idle ones block nobody."""
        self._connections[close_on_fork(request)] = None
        for oldest in list(self._connections)[:-MAX_CONNECTIONS]:
            with contextlib.suppress(OSError):
                oldest.shutdown(socket.SHUT_RDWR)
        super().process_request(request, client_address)

    def shutdown_request(self, request: Any) -> None:
        """Close a connection and stop counting it."""
        self._connections.pop(request, None)
        super().shutdown_request(request)


class _Handler(BaseHTTPRequestHandler):
    """Answers the requests of one connection."""

    server: Dashboard
    timeout = HANDSHAKE_SECONDS
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self) -> None:
        with contextlib.suppress(OSError):
            super().handle()

    def do_GET(self) -> None:
        self._answered = answered = threading.Event()
        try:
            self._respond()
        finally:
            self.server.awaiting_end.discard(answered)
            answered.set()

    def _respond(self) -> None:
        try:
            status, kind, body = self._answer(self.path.partition("?")[0])
        except DriverUnavailable:
            status, kind, body = HTTPStatus.SERVICE_UNAVAILABLE, _TEXT, b"the driver has stopped\n"
        self.send_response(status)
        headers = {"Content-Type": f"{kind}; charset=utf-8", "Content-Length": str(len(body))}
        # A challenge would hold the page's own request behind a prompt, as if nobody answered.
        if status == HTTPStatus.UNAUTHORIZED and "X-Requested-With" not in self.headers:
            headers["WWW-Authenticate"] = 'Basic realm="groupcomm"'
        for name, value in (_HEADERS | headers).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def do_HEAD(self) -> None:
        self.do_GET()

    def _answer(self, path: str) -> tuple[HTTPStatus, str, bytes]:
        driver = self.server.driver
        if path in ("/health", "/healthz"):
            driver._check_running()
            return HTTPStatus.OK, _TEXT, b"ok\n"
        if not self._knows_the_password():
            return HTTPStatus.UNAUTHORIZED, _TEXT, b"`groupcomm secret --page` gives the password\n"
        if self.server.on_loopback and not self._asked_for_loopback():
            return HTTPStatus.FORBIDDEN, _TEXT, b"ask for this page as localhost or 127.0.0.1\n"
        if path == "/end" and not self._await_end():
            return HTTPStatus.OK, "application/json", b"null"
        if path in ("/status", "/status.json", "/end"):
            return HTTPStatus.OK, "application/json", json.dumps(driver.status()).encode()
        if path == "/metrics":
            return HTTPStatus.OK, f"{_TEXT}; version=0.0.4", exposition(driver.status())
        if path not in _FILES:
            return HTTPStatus.NOT_FOUND, _TEXT, b"there are /, /status.json, /metrics and /health\n"
        name, kind = _FILES[path]
        return HTTPStatus.OK, kind, resources.files(__package__).joinpath(name).read_bytes()

    def _await_end(self) -> bool:
        """Hold a page's request, so that it gets the last status if the server closes meanwhile."""
        self.server.awaiting_end.add(self._answered)
        deadline = time.monotonic() + _HOLD_SECONDS
        while not self.server.is_closing.wait(_LOOK_SECONDS):
            if time.monotonic() >= deadline or readable(self.connection, 0):  # so it has closed
                return False
        return True

    def _knows_the_password(self) -> bool:
        if self.server.password is None:
            return True
        scheme, _, token = self.headers.get("Authorization", "").partition(" ")
        with contextlib.suppress(ValueError):
            basic = scheme.lower() == "basic"
            given = base64.b64decode(token).partition(b":")[2] if basic else token.encode()
            return compare_digest(given, self.server.password.encode())
        return False

    def _asked_for_loopback(self) -> bool:
        """Whether the Host header names this machine.

        Without this check a web site could read the page, by pointing its own name at 127.0.0.1.
        """
        with contextlib.suppress(ValueError):
            host = urlsplit(f"//{self.headers.get('Host', 'localhost')}").hostname or ""
            return host in ("localhost", socket.gethostname()) or Address(host, 0).is_loopback
        return False

    def log_message(self, *_: Any, **__: Any) -> None:
        """Keep requests out of the driver's log."""
