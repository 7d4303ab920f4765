"""A path to the soak's own server, on loopback, that can be cut."""

import asyncio
import contextlib


class Proxy:
    def __init__(self, server):
        self._port, self._to_clients, self._to_server = server.port, set(), set()
        self._requests, self._replies = asyncio.Event(), asyncio.Event()
        self.heal()

    async def open(self, url):
        """Gives the same URL, by way of this."""
        self._server = await asyncio.start_server(self._link, "127.0.0.1", 0)
        return url.replace(f":{self._port}/", f":{self._server.sockets[0].getsockname()[1]}/")

    def close(self):
        self._server.close()
        self.reset()

    def cut(self, only_replies):
        self._replies.clear()
        if not only_replies:
            self._requests.clear()

    def heal(self):
        self._requests.set()
        self._replies.set()

    def reset(self, late=None):
        """Heal, but drop the connections. The requests that were held up are lost, or arrive that many seconds late."""
        held, self._requests = self._requests, asyncio.Event()
        for writer in self._to_clients | (self._to_server if late is None else set()):
            writer.transport.abort()
        asyncio.get_running_loop().call_later(late or 0, held.set)
        self.heal()

    async def _link(self, reader, writer):
        with contextlib.suppress(OSError), contextlib.closing(writer):
            back, forth = await asyncio.open_connection("127.0.0.1", self._port)
            await asyncio.gather(
                self._pump(reader, forth, self._requests, self._to_server),
                self._pump(back, writer, self._replies, self._to_clients),
            )

    async def _pump(self, reader, writer, is_open, writers):
        writers.add(writer)
        with contextlib.suppress(OSError), contextlib.closing(writer):
            while data := await reader.read(1 << 16):
                await is_open.wait()
                if writer.is_closing():
                    break
                writer.write(data)
        writers.remove(writer)
