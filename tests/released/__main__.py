"""Records additions to the surface, and writes this version's ledger if it has none."""

import argparse
import asyncio
import sys
from importlib.metadata import version

from . import FOLDER, ledger, snapshot, surface

parser = argparse.ArgumentParser("make released", description=__doc__)
parser.add_argument(
    "--anew", action="store_true", help="accept breaks, and replace this version's ledger"
)
anew = parser.parse_args().anew

now = surface.describe()
if not anew:
    breaks, additions = snapshot.compare(snapshot.read(surface.SNAPSHOT.read_text("utf-8")), now)
    if breaks:
        sys.exit("\n".join(["Nothing was written, since these would break users:", *breaks]))
    print(*additions, sep="\n")
surface.SNAPSHOT.write_text(snapshot.written(now), "utf-8")

folder = FOLDER / version("onceward")
if anew or not folder.exists():
    asyncio.run(ledger.write(folder))
    print(f"Wrote {folder}")
