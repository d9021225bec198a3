"""A TCP relay on loopback that makes a server seem far away, slow to greet, or gone."""

import asyncio
from contextlib import closing, suppress
from threading import Thread


class Relay:
    """A relay that listens on `port`. `latency` is the round trip in seconds; connecting costs one too.

    While `black_hole` is set, connections are accepted and stay open, but nothing passes.
    """

    def __init__(
        self, target_port, latency=0.0, *, handshake_delay=0.0, black_hole=False, address="127.0.0.1"
    ):
        self.address, self.port = address, None
        self.latency, self.handshake_delay, self.black_hole = latency, handshake_delay, black_hole
        self.connections = 0
        self._target_port = target_port
        self._tasks = set()

    def __enter__(self):
        self._loop = asyncio.new_event_loop()
        self._server = self._loop.run_until_complete(asyncio.start_server(self._accept, self.address, 0))
        self.port = self._server.sockets[0].getsockname()[1]
        self._thread = Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()
        return self

    def __exit__(self, *exception):
        asyncio.run_coroutine_threadsafe(self._shut(), self._loop).result()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    async def _shut(self):
        self._server.close()
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    def _accept(self, reader, writer):
        self.connections += 1
        task = self._loop.create_task(self._relay(reader, writer))
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    async def _relay(self, client_reader, client_writer):
        with suppress(OSError), closing(client_writer):
            await asyncio.sleep(self.latency + self.handshake_delay)
            server_reader, server_writer = await asyncio.open_connection(self.address, self._target_port)
            with closing(server_writer):
                up, down = asyncio.Queue(256), asyncio.Queue(256)
                await asyncio.gather(
                    self._take(client_reader, up),
                    self._deliver(up, server_writer),
                    self._take(server_reader, down),
                    self._deliver(down, client_writer),
                )

    async def _take(self, reader, queue):
        data = None
        while data != b"":
            try:
                data = await reader.read(1 << 16)
            except OSError:
                data = b""
            await queue.put((self._loop.time() + self.latency / 2, data))

    async def _deliver(self, queue, writer):
        data = None
        while data != b"":
            due, data = await queue.get()
            await asyncio.sleep(due - self._loop.time())
            while self.black_hole:
                await asyncio.sleep(0.01)
            with suppress(OSError, RuntimeError):  # the other end has left
                if not data:
                    writer.write_eof()
                elif not writer.is_closing():
                    writer.write(data)
                    await writer.drain()
