"""Passes bytes both ways between two connections, unread."""

import asyncio
import contextlib
import socket
from collections.abc import Coroutine

from relay.gateway.tunnels import BUFFER_BYTES, Stream

_LAST_WORDS_SECONDS = 1  # for the other pump to pass on what a side said before it hung up


async def splice(one: Stream, other: Stream) -> None:
    """Until both have finished, or either breaks."""
    with contextlib.closing(one.writer), contextlib.closing(other.writer):
        await _both(_pump(one.reader, other.writer), _pump(other.reader, one.writer))


async def splice_socket(client: socket.socket, upstream: Stream) -> None:
    """The same, for under half the CPU, since streams copy each byte several times. The caller closes `client`."""
    if upstream.writer.get_extra_info("sslcontext"):
        await splice(Stream(*await asyncio.open_connection(sock=client.dup(), limit=BUFFER_BYTES)), upstream)
        return
    with upstream.writer.get_extra_info("socket").dup() as server:
        upstream.writer.close()  # the connection lives on in its duplicate
        await upstream.writer.wait_closed()
        already_read = await upstream.reader.read()
        await _both(_pump_socket(client, server), _pump_socket(server, client, already_read))


async def _both(*pumps: Coroutine[None, None, None]) -> None:
    """Neither outlives this, since its sockets are then closed and their numbers reused."""
    try:
        async with asyncio.TaskGroup() as group:
            for pump in pumps:
                group.create_task(pump)
    except* OSError:
        pass


async def _pump(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    while data := await reader.read(BUFFER_BYTES):
        writer.write(data)
        await writer.drain()
    if writer.can_write_eof():
        writer.write_eof()
    else:
        writer.close()


async def _pump_socket(source: socket.socket, sink: socket.socket, already_read: bytes = b"") -> None:
    data = already_read or await _receive(source)
    while data:
        try:
            await asyncio.get_running_loop().sock_sendall(sink, data)
        except ConnectionError:
            await asyncio.sleep(_LAST_WORDS_SECONDS)
            raise
        data = await _receive(source)
    with contextlib.suppress(OSError):
        sink.shutdown(socket.SHUT_WR)


async def _receive(source: socket.socket) -> bytes:
    await readable(source)  # sock_recv alone would let nothing else run while data keeps coming
    return await asyncio.get_running_loop().sock_recv(source, BUFFER_BYTES)


async def readable(connection: socket.socket) -> None:
    loop, is_readable = asyncio.get_running_loop(), asyncio.Event()
    loop.add_reader(connection, is_readable.set)
    try:
        await is_readable.wait()
    finally:
        loop.remove_reader(connection)
