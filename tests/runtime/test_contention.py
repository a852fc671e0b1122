"""Many workflows in several processes on a few resources."""

import asyncio
import contextlib
import json
import sys
from collections import Counter

import pytest
from support import contender

PROCESSES, EACH, AT_ONCE = 4, 50, 3


@pytest.mark.timeout(300)
@pytest.mark.slow
async def test_200_transfers_between_five_accounts_lose_no_update(app, tmp_path):
    for account in contender.ACCOUNTS:
        (tmp_path / account).write_text('{"balance": 0}\n')
    numbers = range(1, PROCESSES * EACH + 1)

    async def start(first):
        arguments = map(str, (contender.__file__, tmp_path, first, EACH, AT_ONCE))
        pipes = dict.fromkeys(("stdin", "stdout"), asyncio.subprocess.PIPE)
        return await asyncio.create_subprocess_exec(sys.executable, *arguments, **pipes)

    workers = [await start(first) for first in numbers[::EACH]]
    try:
        for worker in workers:
            await worker.stdout.readline()
        reports = await asyncio.gather(*(worker.communicate(b"go\n") for worker in workers))
    finally:
        for worker in workers:
            with contextlib.suppress(ProcessLookupError):
                worker.kill()
            await worker.wait()

    expected = Counter()
    for number in numbers:
        expected.update(dict(contender.moves(number)))
    last = {a: (tmp_path / a).read_text().splitlines()[-1] for a in contender.ACCOUNTS}
    assert {account: json.loads(line)["balance"] for account, line in last.items()} == expected
    assert {(await app.status(f"transfer:{n}")).state for n in numbers} == {"committed"}
    causes = [cause for report, _ in reports for cause in json.loads(report)]
    assert set(causes) - {"dependency"} == {"deadlock"}
