"""Asks the kernel which user has the other end of a TCP connection on this machine."""

import contextlib
import ipaddress
import socket
import struct
from pathlib import Path
from typing import Any, NamedTuple

# From linux/netlink.h, sock_diag.h and inet_diag.h.
_NETLINK_SOCK_DIAG, _BY_FAMILY, _REQUEST = 4, 20, 1
_HEAD = struct.Struct("=IHH8x")  # length, type, flags
_QUESTION = struct.Struct("=BB2xI36s4x8s")  # family, protocol, states, ends, cookie
_ANSWER = struct.Struct("=4x4s56xII")  # ports, uid, inode
_EVERY_STATE, _NO_COOKIE = 0xFFFFFFFF, b"\xff" * 8
_OVERFLOW_UID = 65534
_MAPPED = bytes(10) + b"\xff\xff"


class End(NamedTuple):
    address: bytes  # of 4 bytes for IPv4, even on an IPv6 socket
    port: int

    @classmethod
    def of(cls, name: tuple[Any, ...]) -> "End":
        return cls(ipaddress.ip_address(name[0]).packed.removeprefix(_MAPPED), name[1])


class Owner(NamedTuple):
    uid: int
    inode: int  # 0 once its process has closed it. The kernel then gives root as its user


def ask_netlink(peer: End, own: End) -> Owner | None:
    ports = struct.pack("!HH", peer.port, own.port)
    ends = ports + peer.address.ljust(16, b"\0") + own.address.ljust(16, b"\0")
    family = socket.AF_INET if len(peer.address) == 4 else socket.AF_INET6
    question = _QUESTION.pack(family, socket.IPPROTO_TCP, _EVERY_STATE, ends, _NO_COOKIE)
    with contextlib.suppress(OSError, struct.error):
        with socket.socket(socket.AF_NETLINK, socket.SOCK_DGRAM, _NETLINK_SOCK_DIAG) as kernel:
            kernel.send(_HEAD.pack(_HEAD.size + len(question), _BY_FAMILY, _REQUEST) + question)
            reply, (sender, _) = kernel.recvfrom(4096, socket.MSG_DONTWAIT)
        if sender == 0 and _HEAD.unpack_from(reply)[1] == _BY_FAMILY:
            found, uid, inode = _ANSWER.unpack_from(reply, _HEAD.size)
            # With no such connection, it answers for whatever listens on the peer's port.
            return Owner(uid, inode) if found == ports else None
    return None


def ask_proc(peer: End, own: End) -> Owner | None:
    """For kernels and sandboxes with no sock_diag. It reads all sockets, so it can be slow."""

    def spelled(end: End, prefix: bytes) -> str:
        words = struct.iter_unpack("=I", prefix + end.address)
        return "".join(f"{word:08X}" for (word,) in words) + f":{end.port:04X}"

    tables = {"tcp": b"", "tcp6": _MAPPED} if len(peer.address) == 4 else {"tcp6": b""}
    for table, prefix in tables.items():
        wanted = [spelled(peer, prefix), spelled(own, prefix)]
        with contextlib.suppress(OSError), Path("/proc/net", table).open() as lines:
            for fields in map(str.split, lines):
                if fields[1:3] == wanted:
                    return Owner(int(fields[7]), int(fields[9]))
    return None


def user_of(peer: End, own: End) -> int | None:
    """None if that is not certain."""
    owner = ask_netlink(peer, own) or ask_proc(peer, own)
    return owner.uid if owner and owner.inode and not _stands_for_many(owner.uid) else None


def _stands_for_many(uid: int) -> bool:
    """A user namespace shows all users that it does not map under one id."""
    overflow, is_whole = _OVERFLOW_UID, False
    with contextlib.suppress(OSError, ValueError):
        is_whole = Path("/proc/self/uid_map").read_text().split() == ["0", "0", "4294967295"]
        overflow = int(Path("/proc/sys/kernel/overflowuid").read_text())
    return uid == overflow and not is_whole
