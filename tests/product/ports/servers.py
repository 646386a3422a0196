"""Runs in a sandbox: HTTP on several addresses, HTTPS, and two plain TCP servers."""

import base64
import hashlib
import json
import socket
import socketserver
import ssl
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

GRASPING = {
    "Set-Cookie": "a=1; Domain=run.test; Path=/",
    "Clear-Site-Data": '"*"',
    "Strict-Transport-Security": "max-age=0",
    "Access-Control-Allow-Origin": "*",
    "Service-Worker-Allowed": "/",
    "Cache-Control": "max-age=999",
    "Content-Security-Policy": "default-src *",
}


class Web(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def begin(self, status, headers):
        self.send_response_only(status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()

    def do_GET(self):
        if self.headers["Upgrade"]:
            return self.websocket()
        if self.path == "/cut":
            self.begin(200, {"Transfer-Encoding": "chunked", "Connection": "close"})
            return self.wfile.write(b"4\r\nhalf\r\n")
        seen = json.dumps({"path": self.path} | {name.lower(): value for name, value in self.headers.items()})
        self.begin(200, GRASPING | {"Content-Length": len(seen)})
        self.wfile.write(seen.encode())

    def do_POST(self):
        """Sends each chunk back as it comes."""
        self.begin(200, {"Transfer-Encoding": "chunked"})
        while size := int(self.rfile.readline(), 16):
            self.wfile.write(b"%x\r\n%b" % (size, self.rfile.read(size + 2)))
        self.rfile.readline()
        self.wfile.write(b"0\r\n\r\n")

    def websocket(self):
        proof = hashlib.sha1(self.headers["Sec-WebSocket-Key"].encode() + b"258EAFA5-E914-47DA-95CA-C5AB0DC85B11")
        accept = base64.b64encode(proof.digest()).decode()
        self.begin(101, {"Connection": "Upgrade", "Upgrade": "websocket", "Sec-WebSocket-Accept": accept})
        while head := self.rfile.read(6):
            text = bytes(byte ^ head[2 + n % 4] for n, byte in enumerate(self.rfile.read(head[1] & 127)))
            self.wfile.write(bytes([head[0], len(text)]) + text.upper())


class Web6(ThreadingHTTPServer):
    address_family = socket.AF_INET6


class AnswersAtTheEnd(socketserver.StreamRequestHandler):
    def handle(self):
        self.wfile.write(self.rfile.read()[::-1])


class HangsUpFirst(socketserver.StreamRequestHandler):
    def handle(self):
        self.wfile.write(b"bye")
        self.connection.shutdown(socket.SHUT_WR)
        size = len(self.rfile.read())
        with open("received", "w") as file:
            file.write(str(size))


secure = ThreadingHTTPServer(("", 8443), Web)
tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
tls.load_cert_chain("tls.pem")
secure.socket = tls.wrap_socket(secure.socket, server_side=True)
for server in [
    ThreadingHTTPServer(("127.0.0.1", 8000), Web),
    Web6(("::1", 8001), Web),
    ThreadingHTTPServer(("169.254.21.2", 8002), Web),
    ThreadingHTTPServer(("127.0.0.1", 49999), Web),
    secure,
    socketserver.ThreadingTCPServer(("127.0.0.1", 7000), AnswersAtTheEnd),
    socketserver.ThreadingTCPServer(("127.0.0.1", 7001), HangsUpFirst),
]:
    threading.Thread(target=server.serve_forever).start()
print("listening", flush=True)
threading.Event().wait()
