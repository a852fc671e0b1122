"""Apart from the guard, which every run of pytest imports, since it loads the database driver."""

from .._app.app import App
from .._app.host import Host


class StandIn(Host):
    """The worker of a trial, in place of the app's own."""

    app: App
