"""Runs a command under a seccomp filter that refuses to read other processes, as containers' filters do.

/proc/PID/mem stays open unless the process also calls prctl(PR_SET_DUMPABLE, 0).
"""

import ctypes
import errno
import os
import platform
import struct
import sys

PTRACE_AND_VM_READ = {"x86_64": (101, 310), "aarch64": (117, 270)}[platform.machine()]
LOAD_NUMBER, JUMP_IF_EQUAL, RETURN = 0x20, 0x15, 0x06
ALLOW, REFUSE = 0x7FFF0000, 0x00050000 | errno.EPERM
PR_SET_SECCOMP, PR_SET_NO_NEW_PRIVS, FILTER_MODE = 22, 38, 2
PR_CAPBSET_DROP, CAP_SYS_PTRACE = 24, 19

steps = [(LOAD_NUMBER, 0, 0, 0)]
for number in PTRACE_AND_VM_READ:
    steps += [(JUMP_IF_EQUAL, 0, 1, number), (RETURN, 0, 0, REFUSE)]
steps.append((RETURN, 0, 0, ALLOW))
code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
prctl = ctypes.CDLL(None).prctl
prctl(PR_CAPBSET_DROP, CAP_SYS_PTRACE, 0, 0, 0)  # only root has it to lose
assert prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) == 0
assert prctl(PR_SET_SECCOMP, FILTER_MODE, struct.pack("HP", len(steps), ctypes.addressof(code))) == 0
os.execvp(sys.argv[1], sys.argv[1:])
