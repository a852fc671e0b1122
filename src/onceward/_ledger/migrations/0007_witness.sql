-- Which run of which server holds which copy of the ledger. Records can be lost only between runs,
-- unless a machine is put back with its memory.
CREATE FUNCTION onceward.run() RETURNS text
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN (
        SELECT concat(extract(epoch FROM pg_postmaster_start_time()), ' ', d.oid, ' ', l.xmin)
        FROM pg_database d, onceward.ledger l WHERE datname = current_database()
    );
END
$$;

-- Each run on which workers have worked, and the last of them to stamp it.
CREATE TABLE onceward.runs (
    number bigint NOT NULL,  -- the highest is the latest
    stamped bigint NOT NULL,  -- in microseconds, as a witness has it
    run text PRIMARY KEY,
    witness text NOT NULL,
    vouched text[] NOT NULL DEFAULT '{}'  -- a later run and a witness, which missed nothing there
);
CREATE INDEX runs_latest ON onceward.runs (number);

-- Of a process that can send.
ALTER TABLE onceward.leases ADD COLUMN run text, ADD COLUMN witness text;
