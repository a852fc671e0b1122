"""A cycle's messages: who sends and handles them, their own faults, and their verdict.

A handler writes a row to a table with no unique key. Senders note each acknowledgement in a file,
and a worker's successor does not send those messages again, so that nothing makes up for a loss. A
remote producer's envelopes go straight to the code behind `onceward serve`, with no HTTP.

In each cycle a waiting message's record is tampered with, and the reply to one transaction's COMMIT
is lost. Envelopes are repeated, forged, sent out of turn, and sent from a replaced session.
"""
