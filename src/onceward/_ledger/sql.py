"""The statements in the `.sql` files beside this one, by name."""

from importlib.resources import files

_sections = [
    section.partition("\n")
    for file in files(__package__).iterdir()
    if file.name.endswith(".sql")
    for section in file.read_text("utf-8").split("-- name: ")[1:]
]

SQL: dict[str, bytes] = {name: statement.encode() for name, _, statement in _sections}
