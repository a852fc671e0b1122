-- A message's row in `streams` has "bus:" and its destination for an app, and its lane for a code.
CREATE INDEX streams_lanes ON onceward.streams (app, code, place) WHERE place IS NOT NULL;

-- What came from outside and cannot be verified. It is named by its own bytes, so it can never
-- take the place of anything else.
CREATE TABLE onceward.arrivals (
    arrived_at timestamptz NOT NULL,
    due_at timestamptz NOT NULL,
    id text PRIMARY KEY,
    kind text NOT NULL,
    producer text NOT NULL,  -- as claimed, like the destination
    destination text NOT NULL,
    reason text NOT NULL,
    body bytea NOT NULL
);

-- Requests that have been served, for as long as their time of issue would still pass.
CREATE TABLE onceward.nonces (
    expires_at timestamptz NOT NULL,
    nonce text PRIMARY KEY
);
CREATE INDEX nonces_expiry ON onceward.nonces (expires_at);

-- Claims due messages for the lease `claimer`, or for a new lease of `for_holder`. Of a lane it
-- takes only the first. What a lease has claimed comes due to it again after `lease`, in case the
-- reply was lost. A message that has had `suspect` claims lost is handed out alone.
CREATE FUNCTION onceward.claim(
    inbox text, claimer bigint, for_holder text, lease interval, most integer, suspect integer
) RETURNS TABLE (claimed text, times_lost integer, under bigint)
LANGUAGE plpgsql
SET enable_seqscan = off SET enable_bitmapscan = off SET plan_cache_mode = force_generic_plan
SET jit = off
AS $$
DECLARE
    moment constant timestamptz := clock_timestamp();
    chosen text[];
BEGIN
    WITH RECURSIVE firsts AS (
        (SELECT code, stream FROM onceward.streams WHERE app = inbox AND place IS NOT NULL
         ORDER BY code, place LIMIT 1)
        UNION ALL
        SELECT next.* FROM firsts, LATERAL (
            SELECT code, stream FROM onceward.streams
            WHERE app = inbox AND place IS NOT NULL AND code > firsts.code
            ORDER BY code, place LIMIT 1
        ) next
    ), in_lanes AS (
        SELECT stream, due_at, lost FROM onceward.streams
        WHERE stream = ANY (ARRAY(SELECT stream FROM firsts))
          AND due_at <= moment AND (owner IS NULL OR owner = claimer)
        FOR UPDATE SKIP LOCKED
    ), loose AS (
        SELECT stream, due_at, lost FROM onceward.streams
        WHERE app = inbox AND place IS NULL
          AND due_at <= moment AND (owner IS NULL OR owner = claimer)
        ORDER BY due_at LIMIT most FOR UPDATE SKIP LOCKED
    ), due AS (
        SELECT * FROM in_lanes UNION ALL SELECT * FROM loose ORDER BY due_at LIMIT most
    )
    SELECT coalesce(
        (array_agg(stream ORDER BY due_at) FILTER (WHERE lost >= suspect))[1:1],
        array_agg(stream ORDER BY due_at)
    ) INTO chosen FROM due;

    IF chosen IS NULL THEN
        RETURN;
    ELSIF claimer IS NULL THEN
        INSERT INTO onceward.leases (expires_at, holder) VALUES (moment + lease, for_holder)
        RETURNING epoch INTO claimer;
    ELSE
        -- A claim that a crash forgets is only made again.
        PERFORM set_config('synchronous_commit', 'off', true);
    END IF;
    RETURN QUERY
    WITH taken AS (
        UPDATE onceward.streams SET owner = claimer, due_at = moment + lease
        WHERE stream = ANY (chosen) RETURNING stream, lost
    )
    SELECT stream, lost, claimer FROM taken ORDER BY array_position(chosen, stream);
END
$$;

-- Read at the end of a handler's transaction unless the message was marked done in it.
CREATE FUNCTION onceward.refuse_commit() RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    RAISE invalid_transaction_termination
    USING MESSAGE = 'A handler must not commit tx: Onceward does, with the mark that it is done';
END
$$;

-- Keeps an arrival, or gives it a new reason. False if there is no room.
CREATE FUNCTION onceward.hold_arrival(
    new onceward.arrivals, most integer, most_each integer, most_bytes bigint
) RETURNS boolean
LANGUAGE plpgsql AS $$
BEGIN
    PERFORM pg_advisory_xact_lock('onceward.arrivals'::regclass::oid::bigint);
    UPDATE onceward.arrivals SET reason = new.reason WHERE id = new.id;
    IF NOT FOUND THEN
        INSERT INTO onceward.arrivals SELECT new.* FROM onceward.arrivals
        HAVING count(*) < most AND count(*) FILTER (WHERE producer = new.producer) < most_each
           AND coalesce(sum(octet_length(body)), 0) + octet_length(new.body) <= most_bytes;
    END IF;
    RETURN FOUND;
END
$$;
