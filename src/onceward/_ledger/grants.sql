-- All that a runtime role may do. It can add to the log, but never change it or the schema.
GRANT USAGE ON SCHEMA onceward TO {role};
GRANT SELECT ON onceward.migrations, onceward.ledger TO {role};
GRANT SELECT, INSERT ON onceward.log, onceward.keys, onceward.wrapped_keys TO {role};
GRANT SELECT, INSERT, UPDATE ON onceward.leases, onceward.streams, onceward.origin TO {role};
GRANT SELECT, INSERT, UPDATE, DELETE ON onceward.arrivals, onceward.nonces TO {role};
GRANT SELECT, INSERT, UPDATE, DELETE ON onceward.senders TO {role};
GRANT SELECT, INSERT, UPDATE, DELETE ON onceward.permits, onceward.cooldowns TO {role};
GRANT SELECT, INSERT, UPDATE ON onceward.listings, onceward.tool_types TO {role};
GRANT SELECT, INSERT, UPDATE ON onceward.search, onceward.search_entries TO {role};
GRANT SELECT, INSERT, UPDATE ON onceward.runs TO {role};
