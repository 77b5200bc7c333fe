"""Two real connections, with the splice between them."""

import asyncio
import contextlib
import os
import random
import socket
import struct

import pytest

from relay.gateway.client import Connection, splice_socket


def connected():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        pair = socket.create_connection(listener.getsockname()), listener.accept()[0]
    for each in pair:
        each.setblocking(False)
    return pair


@contextlib.asynccontextmanager
async def tunnel(greeting=b""):
    """The client's end, the server's, and the task between them. The greeting is read before that task begins."""
    (client, near), (far, server) = connected(), connected()
    upstream = Connection(*await asyncio.open_connection(sock=far))
    if greeting:
        server.sendall(b"!" + greeting)
        await upstream.reader.readexactly(1)
    with client, near, server:
        task = asyncio.create_task(splice_socket(near, upstream))
        async with asyncio.timeout(60):
            yield client, server, task
        task.cancel()
        await asyncio.wait([task])


async def send_and_finish(connection, data):
    await asyncio.get_running_loop().sock_sendall(connection, data)
    connection.shutdown(socket.SHUT_WR)


async def read_to_the_end(connection):
    data = bytearray()
    while part := await asyncio.get_running_loop().sock_recv(connection, 8192):
        data += part
        await asyncio.sleep(0)  # slower than the tunnel, so that it meets a full buffer
    return bytes(data)


def open_files():
    return len(os.listdir("/dev/fd"))


def test_every_byte_arrives_in_order_though_one_side_has_finished_and_the_other_is_slow():
    upload, download = (random.Random(seed).randbytes(24 << 20) for seed in (1, 2))

    async def exchange():
        before = open_files()
        async with tunnel(b"Hello") as (client, server, task):
            _, uploaded = await asyncio.gather(send_and_finish(client, upload), read_to_the_end(server))
            _, downloaded = await asyncio.gather(send_and_finish(server, download), read_to_the_end(client))
            await task
        return uploaded == upload, downloaded == b"Hello" + download, open_files() <= before

    assert asyncio.run(exchange()) == (True, True, True)


@pytest.mark.parametrize("broken", [0, 1], ids=["client", "server"])
def test_a_reset_on_either_side_ends_both_pumps(broken):
    async def reset():
        async with tunnel(b"Hello") as (*ends, task):
            await asyncio.get_running_loop().sock_recv(ends[0], 5)
            ends[broken].setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            ends[broken].close()
            await task
            return len(asyncio.all_tasks())

    assert asyncio.run(reset()) == 1


def test_the_last_words_of_a_server_that_hung_up_on_an_upload_still_arrive(monkeypatch):
    monkeypatch.setattr("relay.gateway.client._LAST_WORDS_SECONDS", 60)  # however busy this machine is

    async def refused():
        loop = asyncio.get_running_loop()
        async with tunnel(b"Hello") as (client, server, _):
            await loop.sock_recv(client, 5)
            await loop.sock_sendall(client, b"an upload")
            await loop.sock_recv(server, 2)
            client.sendall(b"and more")
            await asyncio.sleep(0)  # so that the tunnel meets the upload first
            server.sendall(b"Too large")
            server.close()
            return await loop.sock_recv(client, 100)

    assert asyncio.run(refused()) == b"Too large"


@pytest.mark.parametrize("broken", [0, 1], ids=["client", "server"])
def test_a_tunnel_that_is_full_both_ways_ends_when_one_side_dies(broken):
    async def jam():
        async with tunnel(b"Hello") as (*ends, task):
            for _ in range(100):
                for end in ends:
                    with contextlib.suppress(BlockingIOError):
                        end.send(bytes(4 << 20))
                await asyncio.sleep(0)
            ends[broken].close()
            await task
            return len(asyncio.all_tasks())

    assert asyncio.run(jam()) == 1
