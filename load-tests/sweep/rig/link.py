"""The network between one replica and its database: a TCP relay that can hang or be cut."""

import contextlib
import socket
import threading


class Link:
    def __init__(self, server_port: int, cleanup: contextlib.ExitStack) -> None:
        self.server_port = server_port
        self.listener = socket.create_server(("127.0.0.1", 0))
        self.port: int = self.listener.getsockname()[1]
        self.ends: set[socket.socket] = set()
        self.lock = threading.Lock()
        self.is_cut = False
        self.flowing = threading.Event()
        self.flowing.set()
        # Whether a fault has held up some bytes, or turned a connection away.
        self.has_struck = False
        threading.Thread(target=self.accept_all, daemon=True).start()
        cleanup.callback(self.close)

    def hang(self) -> None:
        """Connections stay open, and nothing arrives until the link is mended."""
        self.flowing.clear()

    def cut(self) -> None:
        """Connections break, and so does each new one."""
        with self.lock:
            self.is_cut = True
            for end in self.ends:
                with contextlib.suppress(OSError):
                    end.shutdown(socket.SHUT_RDWR)

    def mend(self) -> None:
        self.is_cut = False
        self.flowing.set()

    def close(self) -> None:
        self.cut()
        self.flowing.set()
        self.listener.shutdown(socket.SHUT_RDWR)
        self.listener.close()

    def accept_all(self) -> None:
        with contextlib.suppress(OSError):
            while True:
                client, _ = self.listener.accept()
                threading.Thread(target=self.relay, args=[client], daemon=True).start()

    def relay(self, client: socket.socket) -> None:
        with client, socket.create_connection(("127.0.0.1", self.server_port)) as server:
            with self.lock:
                if self.is_cut:
                    self.has_struck = True
                    return
                self.ends |= {client, server}
            back = threading.Thread(target=self.copy, args=[server, client], daemon=True)
            back.start()
            self.copy(client, server)
            back.join()
            with self.lock:
                self.ends -= {client, server}

    def copy(self, source: socket.socket, sink: socket.socket) -> None:
        with contextlib.suppress(OSError):
            sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while data := source.recv(1 << 16):
                if not self.flowing.is_set():
                    self.has_struck = True
                    self.flowing.wait()
                sink.sendall(data)
        with contextlib.suppress(OSError):
            sink.shutdown(socket.SHUT_RDWR)
