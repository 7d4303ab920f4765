"""A PostgreSQL server on loopback that seems far away, and a count of the round trips that are waited for."""

import asyncio
import contextlib
import math
import re
import time


class Distance:
    """Passes TCP on, half of `seconds` late in each direction."""

    def __init__(self, url, seconds):
        self._url, self._seconds = url, seconds
        self._port = int(re.search(r"127\.0\.0\.1:(\d+)/", url)[1])
        self._trips, self._writers = [], []

    async def __aenter__(self):
        self._server = await asyncio.start_server(self._link, "127.0.0.1", 0)
        self.url = self._url.replace(f":{self._port}/", f":{self._server.sockets[0].getsockname()[1]}/")
        return self

    async def __aexit__(self, *_):
        self._server.close()
        for writer in self._writers:
            writer.close()
        await asyncio.sleep(self._seconds)

    async def _link(self, reader, writer):
        back, forth = await asyncio.open_connection("127.0.0.1", self._port)
        self._writers += writer, forth
        asked = []

        def answered(data):
            if asked and data[-6:-1] == b"Z\0\0\0\5":  # the server is ready for the next statement
                self._trips.append((time.monotonic(), asked[0]))
                asked.clear()

        await asyncio.gather(
            self._pump(reader, forth, lambda _: asked.append(time.monotonic() - self._seconds / 2)),
            self._pump(back, writer, answered),
        )

    async def _pump(self, reader, writer, on_arrival):
        on_the_way = asyncio.Queue()

        async def deliver():
            while (piece := await on_the_way.get()) is not None:
                await asyncio.sleep(piece[0] - time.monotonic())
                on_arrival(piece[1])
                if not writer.is_closing():
                    writer.write(piece[1])
            writer.close()

        delivering = asyncio.create_task(deliver())
        with contextlib.suppress(OSError):
            while data := await reader.read(1 << 16):
                on_the_way.put_nowait((time.monotonic() + self._seconds / 2, data))
        on_the_way.put_nowait(None)
        await delivering

    def trips(self, since, until):
        """The most that came one after another between two moments of `time.monotonic()`, on whatever connections.

        One follows another if it began in the last quarter of that, since a notification may outrun a reply.
        """
        count, last, slack = 0, -math.inf, self._seconds / 4
        for ended, began in self._trips:
            if began >= max(since, last) - slack and ended <= until + slack:
                count, last = count + 1, ended
        return count
