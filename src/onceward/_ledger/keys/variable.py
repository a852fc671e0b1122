"""ONCEWARD_KEY: the key file's contents, however a shell or a secret manager has passed them on."""

import base64
import json
import re

_BARE = re.compile(r"[0-9a-fA-F]{64}")
_BASE64 = re.compile(r"(?:[A-Za-z0-9+/]{4})*(?:[A-Za-z0-9+/]{2,3})?")
# None of these is a part of any name or key, and .env files and shells add or remove each of them.
_PACKING = re.compile(r"""\\+[nrt]|[\\\s'"\ufeff]""")
_STRING = re.compile(r"\w+(?=:)|\w{10,}")


def contents(text: str) -> bytes | None:
    """What the key file would hold. None if this is nothing like one."""
    text = _PACKING.sub("", text).removeprefix("ONCEWARD_KEY=")
    if not _BARE.fullmatch(text) and _BASE64.fullmatch(unpadded := text.rstrip("=")):
        data = base64.b64decode(unpadded + "==")
        text = _PACKING.sub("", data.decode(json.detect_encoding(data), errors="replace"))
    if _BARE.fullmatch(text):
        text = f"{{format:1,keys:{{1:{text}}}}}"
    if not text.startswith("{"):
        return None
    return _STRING.sub(r'"\g<0>"', text).encode(errors="replace")
