"""only_one_address.py FD HOST PORT COMMAND..., in a new network namespace.

It listens on that address, sends the listener through the socket FD, and becomes the command.
"""

import ipaddress
import os
import socket
import subprocess
import sys

fd, host, port, *command = sys.argv[1:]
address = ipaddress.ip_address(host)
subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
if not address.is_loopback:
    subprocess.run(["ip", "address", "add", host, "dev", "lo"], check=True)
family = socket.AF_INET if address.version == 4 else socket.AF_INET6
with (
    socket.socket(fileno=int(fd)) as channel,
    socket.create_server((host, int(port)), family=family) as listener,
):
    socket.send_fds(channel, [b"!"], [listener.fileno()])
os.execvp(command[0], command)
