"""`torchrun`, with its store listening on loopback alone. PyTorch binds it to every interface."""

import socket

from torch.distributed import TCPStore, run
from torch.distributed.elastic.rendezvous import static_tcp_rendezvous


def on_loopback(host, port, *arguments, **options):
    listener = socket.create_server((host, port))
    return TCPStore(host, port, *arguments, **options, master_listen_fd=listener.detach())


static_tcp_rendezvous.TCPStore = on_loopback
run.main()
