"""The ids under which a person could look work up."""


def ids_in(ledger):
    rows = ledger.sql("SELECT DISTINCT effect_id FROM onceward.log WHERE effect_id ~ '-[0-9]+$'")
    names = ledger.sql("SELECT stream FROM onceward.streams WHERE stream LIKE 'workflow:%'")
    return [id for (id,) in rows] + [name.split(":", 2)[2] for (name,) in names]
