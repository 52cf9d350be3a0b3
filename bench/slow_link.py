"""A proxy on loopback that makes a server seem distant: SERVER_PORT.

Each connection has its own limit on bytes a second, and a delay in each direction. The proxy prints
its port, and runs until its standard input closes.
"""

import asyncio
import contextlib
import sys
import time

BYTES_PER_SECOND, ONE_WAY_SECONDS = 10 << 20, 0.01
READ_BYTES = 256 << 10


async def carry(reader, writer):
    free_at = 0.0  # when the link will have delivered all that it has been given
    with contextlib.closing(writer), contextlib.suppress(OSError):
        while data := await reader.read(READ_BYTES):
            if (now := time.monotonic()) > free_at + ONE_WAY_SECONDS:  # it has been idle
                free_at = now + ONE_WAY_SECONDS
            free_at += len(data) / BYTES_PER_SECOND
            await asyncio.sleep(free_at - now)
            writer.write(data)
            await writer.drain()


async def connect(from_client, to_client):
    port = int(sys.argv[1])
    from_server, to_server = await asyncio.open_connection("127.0.0.1", port, limit=READ_BYTES)
    await asyncio.gather(carry(from_client, to_server), carry(from_server, to_client))


async def main():
    server = await asyncio.start_server(connect, "127.0.0.1", 0, limit=READ_BYTES)
    print(server.sockets[0].getsockname()[1], flush=True)
    await asyncio.to_thread(sys.stdin.read)


if __name__ == "__main__":
    asyncio.run(main())
