"""The part `remote`: agents with a credential and no database, behind faulty links to a server.

`plan` draws a cycle, `round` plays it, and `verdict` judges it. The program under test is `agent`,
and agent.mjs is the same in JavaScript.
"""
