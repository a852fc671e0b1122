"""The fields that stand for the options of `onceward reconcile`."""

from collections import Counter

from ..._app.exports import Scope, Subject
from ..._core.errors import Invalid
from ..._files.export import Columns
from .frame import Form
from .reconcile_memory import File

LONGEST = 4000

LABELS = {
    "tool": "Tool",
    "key": "Key column",
    "result": "Result column",
    "from": "Complete from",
    "until": "Complete until",
    "where": "Rows that were carried out",
    "ignore": "Rows that failed for good",
    "tenant": "Tenant",
    "parts": "Further key columns",
    "argument": "Arguments",
    "fields": "Fields of the result",
}
RARE = ("where", "ignore", "tenant", "parts", "argument", "fields")


def spell(option: str, value: str) -> str:
    return f"{value} under “{LABELS['tool' if option == 'app' else option]}”"


def needs_rare(file: File) -> bool:
    """Whether a field that is folded away has text, or is named by the error."""
    return any(file.typed.get(name) or f"“{LABELS[name]}”" in file.problem for name in RARE)


def tools(named: list[tuple[str, Subject]]) -> dict[str, str]:
    """The label of each value of the field."""
    pairs = sorted({(name, subject.app) for name, subject in named})
    apps = Counter(name for name, _ in pairs)
    return {f"{app}|{name}": f"{name} ({app})" if apps[name] > 1 else name for name, app in pairs}


def typed(form: Form) -> dict[str, str]:
    if long := next((name for name in LABELS if len(form.get(name, "")) > LONGEST), None):
        raise Invalid(f"“{LABELS[long]}” is longer than the limit of {LONGEST:,} characters.")
    return {name: form.get(name, "") for name in LABELS}


def options(file: File) -> tuple[Columns, Scope]:
    given = {name: text.strip() for name, text in file.typed.items()}

    def lines(*names: str) -> list[str]:
        return [line.strip() for n in names for line in given[n].splitlines() if line.strip()]

    for name in ("tool", "key"):
        if not given[name]:
            raise Invalid(f"“{LABELS[name]}” must be given.")
    if given["result"] and given["fields"]:
        raise Invalid(f"Give “{LABELS['result']}” or “{LABELS['fields']}”, and not both.")
    app, _, tool = given["tool"].partition("|")
    period = given["from"] or None, given["until"] or None, file.saved, file.received
    return (
        Columns(lines("key", "parts"), lines("result", "fields"), lines("where"), lines("ignore")),
        Scope(tool, app, given["tenant"] or None, lines("argument"), *period),
    )
