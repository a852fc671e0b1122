"""What has been released keeps working: no name, parameter, flag, setting or route is lost."""

import ast
import inspect
import shutil
from typing import Annotated, TypedDict, Unpack

import pytest
import typer

import onceward as ow
from onceward._app.declare.tool_types import Hooks, UndoHooks
from released import python_api, snapshot, surface


@pytest.fixture(scope="module")
def changes():
    released = snapshot.read(surface.SNAPSHOT.read_text("utf-8"))
    return snapshot.compare(released, surface.describe())


def test_nothing_that_was_released_is_broken(changes):
    assert not changes.breaks, "\n".join(["These would break users:", *changes.breaks])


def test_all_that_is_public_is_recorded(changes):
    advice = "To keep these for good, run `make released`. Otherwise make them private:"
    assert not changes.additions, "\n".join([advice, *changes.additions])


@pytest.mark.parametrize("module", [*python_api.public_modules()], ids=lambda m: m.__name__)
def test_a_public_module_exports_all_that_it_defines_with_no_underscore(module):
    defined = set()
    for node in ast.parse(inspect.getsource(module)).body:
        targets = getattr(node, "targets", [getattr(node, "target", node)])
        defined |= {
            getattr(target, "name", None) or getattr(target, "id", "_") for target in targets
        }

    assert {name for name in defined if not name.startswith("_")} <= {*module.__all__}


def test_tools_and_workflows_have_just_the_attributes_of_their_types():
    app = ow.App("shop")
    tool = app.tool(name="reserve", expires_in=60)(lambda: None)
    declared = {
        ow.Tool: tool,
        UndoHooks: tool.cancel(name="cancel")(lambda result: None),
        Hooks: tool.confirm(name="confirm")(lambda result: None),
        ow.Workflow: app.workflow(name="book")(lambda: None),
    }

    for kind, function in declared.items():
        found = {name for name in vars(function) if not name.startswith("_")}
        assert found == python_api.members(kind).keys() - {"__call__"}, kind


def compared(before, after):
    return snapshot.compare(snapshot.read(snapshot.written(before)), after)


def send(to, text, copies=1, *, by): ...


@pytest.mark.parametrize(
    ("changed", "told"),
    [
        (lambda to, text, *, by: ..., "send copies is gone"),
        (lambda to, body, copies=1, *, by: ..., "send text is gone"),
        (lambda text, to, copies=1, *, by: ..., "send to is no longer: position 1"),
        (lambda to, text, *, copies=1, by: ..., "send copies is no longer: position 3"),
        (lambda to, /, text, copies=1, *, by: ..., "send to is gone"),
        (lambda to, text, copies=2, *, by: ..., "send copies is no longer: default 1"),
        (lambda to, text, copies, *, by: ..., "send copies is now: required"),
        (lambda to, text, copies=1, *, by, why: ..., "send why is new, and required"),
    ],
)
def test_a_changed_signature_is_a_break(changed, told):
    before, after = (python_api.of_objects({"send": f}) for f in (send, changed))

    assert told in compared(before, after).breaks


@pytest.mark.parametrize(
    "changed",
    [
        lambda to, text, copies=1, *, by, why="": ...,
        lambda to, text, copies=1, *, by="": ...,
        lambda to, text, copies=1, urgent=False, *, by: ...,
    ],
)
def test_a_wider_signature_is_an_addition(changed):
    breaks, additions = compared(*(python_api.of_objects({"send": f}) for f in (send, changed)))

    assert additions and not breaks


def test_a_lost_base_attribute_option_or_await_is_a_break():
    class Options(TypedDict, total=False):
        wait: int

    class Others(TypedDict):
        patience: int

    class Before(ValueError):
        def __init__(self):
            self.reason = ""

        async def retry(self, **options: Unpack[Options]): ...

    class After(Exception):
        def __init__(self):
            self._reason = ""

        def retry(self, **options: Unpack[Others]): ...

    found = compared(*(python_api.of_objects({"Late": kind}) for kind in (Before, After)))

    assert sorted(found.breaks) == [
        "Late is no longer: a ValueError",
        "Late.reason is gone",
        "Late.retry is no longer: async",
        "Late.retry patience is new, and required",
        "Late.retry wait is gone",
    ]


def test_a_name_that_is_no_longer_exported_is_a_break(monkeypatch):
    before = python_api.describe()
    monkeypatch.setattr(ow, "__all__", [name for name in ow.__all__ if name != "current"])

    assert compared(before, python_api.describe()) == (["onceward.current is gone"], [])


def test_a_changed_command_is_a_break():
    before, after = typer.Typer(), typer.Typer()

    @before.command("move")
    def move(source: str, target: str, force: bool = False): ...

    @after.command("move")
    def changed(target: str, source: str, by: Annotated[str, typer.Option()]): ...

    before.command("list")(lambda: None)
    after.command("ls")(lambda: None)

    breaks, additions = compared(surface.of_commands(before), surface.of_commands(after))

    assert {told.removeprefix("command onceward ") for told in breaks} == {
        "list is gone",
        "move --force is gone",
        "move --no-force is gone",
        "move --by is new, and required",
        "move <source> is no longer: position 1",
        "move <target> is no longer: position 2",
    }
    assert "command onceward ls is new" in additions


def test_a_lost_route_or_a_newly_required_field_is_a_break():
    before, server = surface.of_routes(surface.server()), surface.server()
    routes = {route.path: route for route in server.routes}
    server.routes.remove(routes["/v1/renew"])
    body = routes["/v1/claim"].openapi_extra["requestBody"]["content"]["application/json"]
    payload = body["schema"]["properties"]["payload"]["contentSchema"]
    payload["properties"]["why"], payload["required"] = {}, ["why"]

    breaks = compared(before, surface.of_routes(server)).breaks

    assert "route POST /v1/renew is gone" in breaks
    assert "route POST /v1/claim payload why is new, and required" in breaks


def test_an_edited_migration_is_a_break_and_a_new_one_is_not(tmp_path):
    folder = shutil.copytree(surface.SOURCE / "_ledger/migrations", tmp_path / "_ledger/migrations")
    before = surface.of_migrations(tmp_path)

    (folder / "9999_more.sql").write_text("SELECT 1;")
    added = compared(before, surface.of_migrations(tmp_path))
    with (folder / "0001_ledger.sql").open("a") as file:
        file.write("SELECT 1;")
    (edited,) = compared(before, surface.of_migrations(tmp_path)).breaks

    assert added == ([], ["migration ledger 9999_more.sql is new"])
    assert edited.startswith("migration ledger 0001_ledger.sql is no longer: sha256 ")
