"""Makes a launcher's store listen on loopback alone. PyTorch binds it to every interface."""

import socket

from torch.distributed import TCPStore
from torch.distributed.elastic.rendezvous import static_tcp_rendezvous


def on_loopback(host, port, *arguments, **options):
    listener = socket.create_server((host, port))
    options |= {"master_listen_fd": listener.detach(), "use_libuv": False}  # as PyTorch 2.5 needs
    return TCPStore(host, port, *arguments, **options)


static_tcp_rendezvous.TCPStore = on_loopback
