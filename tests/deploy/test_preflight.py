import socket
import sys

import pytest

from caravan.deploy.errors import UserError
from caravan.deploy.preflight import listen, reserve


@pytest.mark.skipif(sys.platform != "linux", reason="other systems share no bound port")
def test_a_reserved_port_is_kept_for_the_ingress():
    with reserve("127.0.0.1", 0) as holder:
        address = holder.getsockname()
        with socket.socket() as other, pytest.raises(OSError, match="in use"):
            other.bind(address)
        with pytest.raises(ConnectionRefusedError):
            socket.create_connection(address)
        with listen(*address), pytest.raises(UserError, match="in use"):
            reserve(*address)
