-- Notes who renewed each lease last, and on which clock. That tells a worker which has yet to learn
-- of a skip from one that has died.
CREATE TABLE trial.renewals (
    epoch bigint PRIMARY KEY,
    backend integer NOT NULL,
    skipped interval NOT NULL
);
GRANT SELECT, INSERT, UPDATE ON trial.renewals TO PUBLIC;

CREATE FUNCTION trial.note_renewal() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    INSERT INTO trial.renewals SELECT NEW.epoch, pg_backend_pid(), skipped FROM trial.clock
    ON CONFLICT (epoch) DO UPDATE SET backend = excluded.backend, skipped = excluded.skipped;
    RETURN NULL;
END
$$;

CREATE TRIGGER note_renewal AFTER INSERT OR UPDATE OF expires_at ON onceward.leases FOR EACH ROW
WHEN (NEW.holder IS NULL AND current_setting('trial.skipping', true) IS NULL)
EXECUTE FUNCTION trial.note_renewal();
