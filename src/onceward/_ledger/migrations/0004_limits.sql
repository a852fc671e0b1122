-- The calls that count against a tool's limits.
CREATE TABLE onceward.permits (
    epoch bigint NOT NULL,
    number bigint NOT NULL,
    sent_at timestamptz,  -- when its request had surely been made, once that is known
    timeout interval NOT NULL,
    running boolean NOT NULL,
    app text NOT NULL,
    tool text NOT NULL,
    tenant text NOT NULL,
    PRIMARY KEY (epoch, number)
) WITH (autovacuum_vacuum_scale_factor = 0, autovacuum_vacuum_threshold = 1000);
CREATE INDEX permits_tenant ON onceward.permits (app, tool, tenant);

-- Until when a provider has asked for no more requests. An empty tenant stands for all.
CREATE TABLE onceward.cooldowns (
    until timestamptz NOT NULL,
    app text NOT NULL,
    tool text NOT NULL,
    tenant text NOT NULL,
    PRIMARY KEY (app, tool, tenant)
);

-- The topic of a queued effect ends in its tenant's tag. One that a worker has taken out is due.
CREATE INDEX streams_queued ON onceward.streams (app, code, (topic COLLATE "C"), opened_at)
WHERE topic ^@ 'queued:' AND due_at IS NULL;
-- A workflow's label stands for its function and its tenant.
CREATE INDEX streams_fair ON onceward.streams (app, (label COLLATE "C"), due_at)
WHERE due_at IS NOT NULL AND code ^@ 'workflow:';

-- Takes note of what became of a worker's permits, and grants what the limits leave room for.
-- Returns the numbers granted, and for how many seconds the tool's rate will grant no more.
-- Its commit waits for the disk: a lost grant would exceed a limit, and a lost end would block one.
--
-- news:   [epoch, number, whether it still runs, when it was sent or null]
-- kept:   the numbers below `below` that the worker has. A grant whose reply was lost is not.
-- wanted: [number, tenant]
CREATE FUNCTION onceward.permit(request jsonb, OUT granted bigint[], OUT pause float8)
LANGUAGE plpgsql
SET enable_seqscan = off SET jit = off
AS $$
DECLARE
    for_app constant text := request->>'app';
    for_tool constant text := request->>'tool';
    ours constant bigint := request->'epoch';
    concurrency constant bigint := request->>'concurrency';
    calls constant bigint := request->'rate'->>0;
    period constant interval := (request->'rate'->>1)::float8 * interval '1 second';
    own_concurrency constant bigint := request->>'tenant_concurrency';
    own_calls constant bigint := request->'tenant_rate'->>0;
    own_period constant interval := (request->'tenant_rate'->>1)::float8 * interval '1 second';
    moment timestamptz;
    oldest timestamptz;
    under_way bigint;
    recent bigint;
    wanted jsonb;
    at_limit text[] := '{}';
BEGIN
    PERFORM pg_advisory_xact_lock(hashtext(for_app), hashtext(for_tool));
    moment := clock_timestamp();
    granted := '{}';
    pause := 0;

    UPDATE onceward.permits SET running = (n->2)::boolean, sent_at = to_timestamp((n->>3)::float8)
    FROM jsonb_array_elements(request->'news') n
    WHERE epoch = (n->0)::bigint AND number = (n->1)::bigint AND running;

    -- The calls of a worker that is gone may run for their timeout yet.
    UPDATE onceward.permits p
    SET sent_at = coalesce(sent_at, gone.at), running = gone.at + timeout > moment
    FROM (
        SELECT epoch, coalesce(expires_at, '-infinity') AS at
        FROM (SELECT DISTINCT epoch FROM onceward.permits
              WHERE app = for_app AND tool = for_tool AND running) holders
        LEFT JOIN onceward.leases USING (epoch) WHERE ended IS NOT FALSE
    ) gone
    WHERE p.epoch = gone.epoch AND app = for_app AND tool = for_tool AND running
      AND (sent_at IS NULL OR gone.at + timeout <= moment);

    -- One that its worker does not have may have been used, and that news lost in a failover.
    UPDATE onceward.permits SET running = false, sent_at = coalesce(sent_at, moment)
    WHERE app = for_app AND tool = for_tool AND running AND epoch = ours
      AND number < (request->'below')::bigint AND NOT request->'kept' @> to_jsonb(number);

    DELETE FROM onceward.permits WHERE app = for_app AND tool = for_tool AND NOT running
      AND (sent_at + greatest(period, own_period) > moment) IS NOT TRUE;

    SELECT count(*) FILTER (WHERE running),
           count(*) FILTER (WHERE coalesce(sent_at, moment) + period > moment),
           min(coalesce(sent_at, moment - period)) FILTER (
               WHERE coalesce(sent_at, moment) + period > moment
           )
    INTO under_way, recent, oldest
    FROM onceward.permits WHERE app = for_app AND tool = for_tool;

    FOR wanted IN SELECT jsonb_array_elements(request->'wanted') LOOP
        IF recent >= calls THEN
            pause := greatest(extract(epoch FROM oldest + period - moment), 0);
        END IF;
        EXIT WHEN under_way >= concurrency OR recent >= calls;
        CONTINUE WHEN wanted->>1 = ANY (at_limit);
        IF coalesce(own_concurrency, own_calls) IS NOT NULL AND (
            SELECT count(*) FILTER (WHERE running) >= own_concurrency OR count(*) FILTER (
                WHERE coalesce(sent_at, moment) + own_period > moment
            ) >= own_calls
            FROM onceward.permits WHERE app = for_app AND tool = for_tool AND tenant = wanted->>1
        ) THEN
            at_limit := at_limit || (wanted->>1);
            CONTINUE;
        END IF;
        INSERT INTO onceward.permits VALUES (
            ours, (wanted->0)::bigint, NULL, (request->'timeout')::float8 * interval '1 second',
            true, for_app, for_tool, wanted->>1
        ) ON CONFLICT DO NOTHING;
        IF FOUND THEN
            granted := granted || (wanted->0)::bigint;
            under_way := under_way + 1;
            recent := recent + 1;
        END IF;
    END LOOP;
END
$$;

-- Hands out a tool's oldest queued effects, equally many for each of the tenants after `last`.
-- Like the sweep's, they come due after `lease` in case their taker dies.
CREATE FUNCTION onceward.dequeue(
    for_app text, for_code text, last text, served text[], lease interval, most integer
) RETURNS TABLE (name text, tenant text)
LANGUAGE plpgsql
SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off
AS $$
DECLARE
    topics text[] := '{}';
    next text COLLATE "C" := coalesce('queued:' || last, '');
BEGIN
    WHILE cardinality(topics) < most LOOP
        SELECT topic INTO next FROM onceward.streams
        WHERE app = for_app AND code = for_code AND topic ^@ 'queued:' AND due_at IS NULL
          AND topic COLLATE "C" > next
        ORDER BY topic COLLATE "C" LIMIT 1;
        EXIT WHEN NOT FOUND;
        IF substr(next, 8) <> ALL (served) THEN
            topics := topics || next::text;
        END IF;
    END LOOP;

    RETURN QUERY
    WITH taken AS (
        UPDATE onceward.streams SET due_at = clock_timestamp() + lease WHERE stream = ANY (ARRAY(
            SELECT stream FROM unnest(topics) one, LATERAL (
                SELECT stream FROM onceward.streams
                WHERE app = for_app AND code = for_code AND topic ^@ 'queued:' AND due_at IS NULL
                  AND topic COLLATE "C" = one
                ORDER BY opened_at LIMIT most / greatest(cardinality(topics), 1)
                FOR UPDATE SKIP LOCKED
            ) oldest
        ))
        RETURNING stream, topic, opened_at
    )
    SELECT stream::text, substr(topic, 8) FROM taken ORDER BY topic COLLATE "C", opened_at;
END
$$;

-- The sweep for a backlog: equally many due workflows of each function and tenant after `last`.
CREATE FUNCTION onceward.sweep_fairly(
    for_app text, codes text[], last text, lease interval, most integer
) RETURNS TABLE (name text, share text)
LANGUAGE plpgsql
SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off
AS $$
DECLARE
    moment constant timestamptz := clock_timestamp();
    shares text[] := '{}';
    next text COLLATE "C" := last;
    its_code text;
BEGIN
    WHILE cardinality(shares) < most LOOP
        SELECT label, code INTO next, its_code FROM onceward.streams
        WHERE app = for_app AND code ^@ 'workflow:' AND due_at <= moment
          AND label COLLATE "C" > next
        ORDER BY label COLLATE "C", due_at LIMIT 1;
        EXIT WHEN NOT FOUND;
        IF its_code = ANY (codes) THEN
            shares := shares || next::text;
        END IF;
    END LOOP;

    RETURN QUERY
    WITH taken AS (
        UPDATE onceward.streams SET due_at = moment + lease WHERE stream = ANY (ARRAY(
            SELECT stream FROM unnest(shares) one, LATERAL (
                SELECT stream FROM onceward.streams
                WHERE app = for_app AND code ^@ 'workflow:' AND due_at <= moment
                  AND label COLLATE "C" = one
                ORDER BY due_at LIMIT most / greatest(cardinality(shares), 1)
                FOR UPDATE SKIP LOCKED
            ) oldest
        ))
        RETURNING stream, label AS head
    )
    SELECT stream::text, head FROM taken ORDER BY head COLLATE "C";
END
$$;
