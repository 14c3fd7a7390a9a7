"""Stands for `clusterctl` in a shell script: `python -IS warm_client.py DESCRIPTOR WORD...`. See `warm.py`.

It imports only what is built into Python, since its start is all that it costs.
"""

import _socket
import marshal
import os
import sys

if __name__ == "__main__":
    server = _socket.socket(fileno=int(sys.argv[1]))
    ours, theirs = _socket.socketpair()
    descriptors = b"".join(each.to_bytes(4, sys.byteorder) for each in (theirs.fileno(), 0, 1, 2))
    server.sendmsg([b"!"], [(_socket.SOL_SOCKET, _socket.SCM_RIGHTS, descriptors)])
    theirs.close()
    ours.sendall(marshal.dumps((sys.argv[2:], os.getcwd(), dict(os.environ), os.umask(0))))
    ours.shutdown(_socket.SHUT_WR)
    sys.exit(int(ours.recv(16)))
