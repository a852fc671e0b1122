"""The ids under which a person could look work up."""

from support.stored import workflows_in


def ids_in(ledger):
    rows = ledger.sql("SELECT DISTINCT effect_id FROM onceward.log WHERE effect_id ~ '-[0-9]+$'")
    return [*(id for (id,) in rows), *workflows_in(ledger)]
