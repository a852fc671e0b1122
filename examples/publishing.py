"""Two worker processes read the same site, and each publishes it with one page more."""

import multiprocessing
import sys
import time
from multiprocessing.synchronize import Barrier

import pretend
from pretend import PROTECTED, app, say

import onceward as ow

PROFILES = ["externally-mediated"]
SITE = "site" if PROTECTED else None  # naming the resource is all the protection there is


@app.tool(read_only=True, resource=SITE)
def read_site() -> list[str]:
    return pretend.latest("pages") or ["home"]


@app.tool(resource=SITE)
def publish(pages: list[str]) -> None:
    pretend.do(f"the site is now {', '.join(pages)}", resource="site", pages=pages)


def add(page: str, both: Barrier) -> None:
    with app, app.begin(f"add:{page}", require=PROFILES):
        base = read_site()
        both.wait()  # so that they start from the same base on every run
        try:
            publish([*base, page])
        except ow.Stale as stale:
            say(stale)
            publish([*read_site(), page])
        if not PROTECTED:
            both.wait()  # nothing keeps either out while the other is undecided
            time.sleep(1)  # an overlap shorter than the error of the workers' clocks cannot show


def main() -> None:
    processes = multiprocessing.get_context("spawn")
    both = processes.Barrier(2, timeout=60)
    workers = [processes.Process(target=add, args=(page, both)) for page in ("news", "prices")]
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join()
    if any(worker.exitcode for worker in workers):
        sys.exit("A worker failed.")
    say(f"The site has {len(pretend.latest('pages'))} of its 3 pages.")


if __name__ == "__main__":
    main()
    pretend.show_how_to_judge(PROFILES)
