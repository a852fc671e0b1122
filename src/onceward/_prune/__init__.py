"""Moving finished work out of the ledger, into an archive."""
