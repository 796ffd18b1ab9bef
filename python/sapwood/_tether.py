"""`_tether.py PARENT PROGRAM...` becomes a program that Linux kills when its parent ends.

It is a script because no code may run between fork and exec in a process that has threads.
"""

import ctypes
import os
import signal
import sys

PR_SET_PDEATHSIG = 1

if __name__ == "__main__":
    parent, *command = sys.argv[1:]
    if ctypes.CDLL(None, use_errno=True).prctl(PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL)):
        sys.exit(f"sapwood: cannot tie the server to Python: {os.strerror(ctypes.get_errno())}")
    if os.getppid() == int(parent):  # else it has ended already
        os.execv(command[0], command)
