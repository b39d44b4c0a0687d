"""An SFTP server for machines without OpenSSH: sftp_stand_in.py SSH_FOLDER PORT."""

import asyncio
import os
import sys

import asyncssh


class Files(asyncssh.SFTPServer):
    def rename(self, old, new):
        os.link(old, new)  # as OpenSSH does, so that it never replaces
        os.remove(old)  # noqa: PTH107


class Jumps(asyncssh.SSHServer):
    def connection_requested(self, host, *_):
        return host == "127.0.0.1"


async def serve(folder, port):
    keys = {"server_host_keys": [f"{folder}/host"], "authorized_client_keys": f"{folder}/key.pub"}
    await asyncssh.listen("127.0.0.1", int(port), server_factory=Jumps, sftp_factory=Files, **keys)
    await asyncio.Future()


if __name__ == "__main__":
    asyncio.run(serve(*sys.argv[1:]))
