-- Each room has bounds of its own, and is divided into shares: see `_bus/arrivals.py`.
ALTER TABLE onceward.arrivals
    ADD COLUMN room text NOT NULL DEFAULT 'strangers',
    ADD COLUMN share text NOT NULL DEFAULT '';

-- From where each producer and source of webhooks has sent something verified and new.
CREATE TABLE onceward.senders (
    seen_at timestamptz NOT NULL,
    producer text NOT NULL,
    place text NOT NULL,  -- a digest of the address
    PRIMARY KEY (producer, place)
);

DROP FUNCTION onceward.hold_arrival;

-- Keeps an arrival, or gives it a new reason: 'new' or 'again', or NULL if there is no room.
-- A share stops growing at a third of what is still free, so there is always some left for the next.
CREATE FUNCTION onceward.hold_arrival(new onceward.arrivals, most integer, most_bytes bigint)
RETURNS text
LANGUAGE plpgsql AS $$
BEGIN
    PERFORM pg_advisory_xact_lock('onceward.arrivals'::regclass::oid::bigint);
    UPDATE onceward.arrivals SET reason = new.reason WHERE id = new.id;
    IF FOUND THEN
        RETURN 'again';
    END IF;
    INSERT INTO onceward.arrivals
    SELECT new.* FROM (
        SELECT count(*) FILTER (WHERE share = new.share) AS own,
               coalesce(sum(octet_length(body)) FILTER (WHERE share = new.share), 0) AS own_bytes,
               most - count(*) AS free,
               most_bytes - coalesce(sum(octet_length(body)), 0) AS free_bytes
        FROM onceward.arrivals WHERE room = new.room
    ) used
    WHERE 3 * own < free AND 3 * own_bytes < free_bytes AND octet_length(new.body) <= free_bytes;
    RETURN CASE WHEN FOUND THEN 'new' END;
END
$$;
