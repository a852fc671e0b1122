"""Moves finished work from the ledger to an archive, and leaves what refuses a duplicate."""
