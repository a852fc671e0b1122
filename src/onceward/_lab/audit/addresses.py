"""Which addresses a stranger may send us to."""

from collections.abc import Iterable
from ipaddress import IPv4Address, IPv4Network, IPv6Address, IPv6Network

Address = IPv4Address | IPv6Address
Network = IPv4Network | IPv6Network

_UNICAST = IPv6Network("2000::/3")
_NAT64 = IPv6Network("64:ff9b::/96")
# Older Pythons call most of the first global. The second is a service of every Azure host.
_LOCAL = (IPv4Network("192.0.0.0/24"), IPv4Network("168.63.129.16/32"))


def permitted(address: Address, allowed: Iterable[Network]) -> bool:
    return _public(address) or any(address in network for network in allowed)


def _public(address: Address) -> bool:
    if isinstance(address, IPv4Address):
        is_local = address.is_multicast or any(address in network for network in _LOCAL)
        return address.is_global and not is_local
    if address in _NAT64:
        return _public(IPv4Address(address.packed[-4:]))
    return address in _UNICAST and address.is_global and not (address.sixtofour or address.teredo)
