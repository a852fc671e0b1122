"""A real PgBouncer in front of a cluster, on a socket in a private folder."""

import subprocess
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import quote

from onceward._ledger.embedded import SUPERUSER, account
from support.programs import need

_CONFIGURATION = """\
[databases]
* = {route}

[pgbouncer]
listen_addr =
listen_port = 5432
unix_socket_dir = {folder}/socket
auth_type = trust
auth_file = {folder}/users
pool_mode = {mode}
default_pool_size = {size}
server_tls_sslmode = disable
max_client_conn = 500
; Every test has a database of its own, whose connections would otherwise pile up.
server_idle_timeout = 2
; So that whatever relies on a session fails every time, and not only under load.
server_round_robin = 1
server_reset_query_always = 1
"""


class Pooler:
    """Stands in for its cluster, for those who only connect."""

    def __init__(self, folder):
        self.socket_path = folder / "socket" / ".s.PGSQL.5432"

    def url(self, user=SUPERUSER, database="postgres"):
        host = quote(str(self.socket_path.parent))
        return f"postgresql://{user}@/{database}?host={host}&port=5432"


@contextmanager
def pgbouncer(cluster, route=None, mode="transaction", size=20):
    program, server = need("pgbouncer"), cluster.socket_path
    route = route or f"host={server.parent} port={server.suffix[1:]}"
    # The path of a socket must be short.
    with tempfile.TemporaryDirectory(dir="/tmp") as name:
        folder = Path(name)
        user = account.choose(folder)  # like PostgreSQL, it will not run as root
        user.make_folder(folder / "socket")
        (folder / "users").write_text(f'"{SUPERUSER}" ""\n"onceward_runtime" ""\n')
        text = _CONFIGURATION.format(route=route, folder=folder, mode=mode, size=size)
        (settings := folder / "pgbouncer.ini").write_text(text)
        with (log := folder / "log").open("wb") as output:
            process = subprocess.Popen([*user.prefix, program, settings], stderr=output)
        try:
            pooler, deadline = Pooler(folder), time.monotonic() + 60
            while "process up" not in log.read_text():
                if process.poll() is not None or time.monotonic() > deadline:
                    raise RuntimeError(f"PgBouncer did not start:\n{log.read_text()}")
                time.sleep(0.02)
            yield pooler
        finally:
            process.kill()
            process.wait()
