"""A path to the soak's own server, on loopback, that can be cut."""

import asyncio
import contextlib


class Proxy:
    def __init__(self, server):
        self._port, self._writers = server.port, set()
        self._requests, self._replies = asyncio.Event(), asyncio.Event()
        self.heal(reset=False)

    async def open(self, url):
        """Gives the same URL, by way of this."""
        self._server = await asyncio.start_server(self._link, "127.0.0.1", 0)
        return url.replace(f":{self._port}/", f":{self._server.sockets[0].getsockname()[1]}/")

    def close(self):
        self._server.close()
        self.heal(reset=True)

    def cut(self, only_replies):
        self._replies.clear()
        if not only_replies:
            self._requests.clear()

    def heal(self, reset):
        """What was held up arrives late. With `reset` it is lost, and its connections with it."""
        for writer in self._writers if reset else ():
            writer.transport.abort()
        self._requests.set()
        self._replies.set()

    async def _link(self, reader, writer):
        with contextlib.suppress(OSError), contextlib.closing(writer):
            back, forth = await asyncio.open_connection("127.0.0.1", self._port)
            await asyncio.gather(self._pump(reader, forth, self._requests), self._pump(back, writer, self._replies))

    async def _pump(self, reader, writer, is_open):
        self._writers.add(writer)
        with contextlib.suppress(OSError), contextlib.closing(writer):
            while data := await reader.read(1 << 16):
                await is_open.wait()
                if writer.is_closing():
                    break
                writer.write(data)
        self._writers.remove(writer)
