"""Takes one person's values out of finished work, in the ledger and in archives."""
