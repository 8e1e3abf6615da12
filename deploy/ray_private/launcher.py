"""What the raylet runs to start a worker: it hands its arguments to the fork server, and exits.

Run as a bare script, so that it starts in milliseconds.
"""

import marshal
import os
import socket
import sys

if __name__ == "__main__":
    with socket.socket(socket.AF_UNIX) as connection:
        connection.connect(sys.argv[1])
        connection.sendall(marshal.dumps((sys.argv[2:], dict(os.environ))))
