"""Starts the worker of `cluster="node"`: `node_script.py IDLE_SECONDS IMPORT_PATH SOCKET LOG_FD`."""

import os
import signal
import sys

if __name__ == "__main__":
    if os.fork():  # so that it is no descendant of a rank, for those who kill a whole tree
        os._exit(0)
    os.setsid()
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_SETMASK, {signal.SIGUSR1, signal.SIGUSR2})  # until they have handlers
    idle_seconds, import_path, socket_path, log = sys.argv[1:]
    sys.path[:] = dict.fromkeys([*import_path.split(os.pathsep), *sys.path])

    from stoker_worker.service import node

    node.serve(socket_path, int(log), float(idle_seconds))
