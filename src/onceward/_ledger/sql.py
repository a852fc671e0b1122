"""The migrations by number, and the statements in the `.sql` files beside this one by name."""

from importlib.resources import files

MIGRATIONS = {
    int(file.name.partition("_")[0]): file
    for file in files(__package__).joinpath("migrations").iterdir()
    if file.name.endswith(".sql")
}
VERSION = max(MIGRATIONS)  # which a statement can name as $VERSION

_sections = [
    section.replace("$VERSION", str(VERSION)).partition("\n")
    for file in files(__package__).iterdir()
    if file.name.endswith(".sql")
    for section in file.read_text("utf-8").split("-- name: ")[1:]
]

SQL: dict[str, bytes] = {name: statement.encode() for name, _, statement in _sections}
