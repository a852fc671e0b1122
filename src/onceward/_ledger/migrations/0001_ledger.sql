-- The ledger's identity. Effect ids derive from it, and every stream's chain starts from it.
CREATE TABLE onceward.ledger (
    only_row boolean PRIMARY KEY DEFAULT true CHECK (only_row),
    id uuid NOT NULL DEFAULT gen_random_uuid()
);
INSERT INTO onceward.ledger DEFAULT VALUES;

-- Where the ledger was last seen, and when. Finding it elsewhere gives a restore away.
CREATE TABLE onceward.origin (
    only_row boolean PRIMARY KEY DEFAULT true CHECK (only_row),
    place text NOT NULL,
    timeline text,
    synchronous boolean NOT NULL,
    seen_at timestamptz NOT NULL
);

-- Lets start-up tell a wrong key from a forged record. A fingerprint cannot seal.
CREATE TABLE onceward.keys (
    version integer PRIMARY KEY,
    fingerprint text NOT NULL
);

-- The only source of truth. `destination` names the stream.
CREATE TABLE onceward.log (
    log_id bigint NOT NULL,
    session_epoch bigint NOT NULL,
    issued_at timestamptz NOT NULL,
    event_id uuid NOT NULL,
    schema_version integer NOT NULL,
    destination text COLLATE "C" NOT NULL,
    effect_id text NOT NULL,
    producer_id text NOT NULL,
    route_status text NOT NULL,
    payload_digest text NOT NULL,
    payload bytea NOT NULL,
    PRIMARY KEY (destination, log_id)
);
-- Lets the console read a stretch of time. It has one entry for each 32 pages of the log.
CREATE INDEX log_time ON onceward.log USING brin (issued_at timestamptz_minmax_multi_ops)
WITH (pages_per_range = 32, autosummarize = on);

-- One lease covers all that a worker claims. Once `ended`, it can never be renewed.
CREATE TABLE onceward.leases (
    epoch bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    expires_at timestamptz NOT NULL,
    ended boolean NOT NULL DEFAULT false,
    holder text,  -- the remote producer that it was given to, if any
    app text,  -- with `codes`, the work that its worker can take on
    codes text[]
);
CREATE INDEX leases_alive ON onceward.leases (epoch) WHERE NOT ended;

-- An index of the log, which says where to look. It can be rebuilt.
CREATE TABLE onceward.streams (
    head bigint NOT NULL,  -- how many records the stream has
    owner bigint,
    opened_at timestamptz NOT NULL,
    due_at timestamptz,
    held_at timestamptz,
    app_notice_at timestamptz,  -- when an app's callback next looks for a hold, if not at held_at
    ledger_notice_at timestamptz,  -- the same for the webhook of the whole ledger
    place bigint,  -- of an ordered message in its lane, until it is finished
    lost integer NOT NULL DEFAULT 0,  -- claims that ran out since its last record
    blocked boolean NOT NULL,
    stream text COLLATE "C" PRIMARY KEY,
    app text NOT NULL,
    label text,
    code text NOT NULL,
    state text NOT NULL,
    topic text,  -- approval, quarantine, pause or residue, if it waits because of one
    fault text
);
CREATE INDEX streams_owned ON onceward.streams (owner) WHERE owner IS NOT NULL;
CREATE INDEX streams_due ON onceward.streams (app, due_at) WHERE due_at IS NOT NULL AND place IS NULL;
CREATE INDEX streams_held ON onceward.streams (held_at) WHERE held_at IS NOT NULL;
-- A call in flight has an owner, so one that simply succeeds never enters these three.
-- The time is an expression, so that no plan can walk `streams_held` in search of a rare tool.
-- So is the app, or a plan without statistics would take `streams_app_notice`, and sort it all.
-- The name breaks ties, and is cut since the whole of it might not fit in an entry.
CREATE INDEX streams_inbox
ON onceward.streams (
    (app || ''), code, coalesce(topic, ''), (held_at AT TIME ZONE 'UTC'), left(stream, 300)
)
WHERE held_at IS NOT NULL AND owner IS NULL;
CREATE INDEX streams_app_notice ON onceward.streams (app, coalesce(app_notice_at, held_at))
WHERE held_at IS NOT NULL AND owner IS NULL;
CREATE INDEX streams_ledger_notice ON onceward.streams (coalesce(ledger_notice_at, held_at))
WHERE held_at IS NOT NULL AND owner IS NULL;

-- What a worker has vetted before it sends: which run of which server holds which copy of the
-- ledger, whether commits wait for a standby, and the number of the brakes' records.
CREATE FUNCTION onceward.footing() RETURNS text
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN concat(
        extract(epoch FROM pg_postmaster_start_time()), ' ',
        pg_relation_filepath('onceward.ledger'), ' ', (SELECT xmin FROM onceward.ledger),
        CASE WHEN current_setting('synchronous_standby_names') = '' THEN '|alone|'
             ELSE '|synchronous|' END,
        (SELECT max(log_id) FROM onceward.log WHERE destination = 'brakes')
    );
END
$$;

-- A hosted service may keep the cluster's id and the timeline from a plain role.
CREATE FUNCTION onceward.whereabouts(OUT place text, OUT timeline text)
LANGUAGE plpgsql AS $$
BEGIN
    SELECT concat(d.oid, ' ', l.xmin) INTO place
    FROM pg_database d, onceward.ledger l WHERE datname = current_database();
    BEGIN
        place := concat(place, ' ', (pg_control_system()).system_identifier);
        timeline := left(pg_walfile_name(pg_current_wal_insert_lsn()), 8);
    EXCEPTION
        WHEN insufficient_privilege OR feature_not_supported OR object_not_in_prerequisite_state
        THEN NULL;
    END;
END
$$;

-- Appends a batch of writes. Returns its "footing", and the writes left out, each with the reason:
--   conflict  one of its streams does not end where the writer believed
--   fenced    the writer's lease is over
--   moved     the footing is not the one that the writer has vetted
--   done      this very write is in the log already, so the reply to its commit was lost
--
-- parts:     [write, stream, last log_id, last seal, first new seal, fencing epoch or null,
--             footing or null]
-- envelopes: [write, the ten fields in their order, payload]
-- rows:      [write, stream, head, time, app, label, code, state, owner, due_at, held_at, blocked,
--             place, topic]
-- wakes:     [write, stream]
CREATE FUNCTION onceward.append(batch jsonb, patient boolean DEFAULT false) RETURNS jsonb
LANGUAGE plpgsql
-- A plan made while the tables were small must stay right when they are large.
SET enable_seqscan = off SET plan_cache_mode = force_generic_plan SET jit = off
-- A row that somebody's open transaction holds must not stall the rest of the batch.
SET lock_timeout = '250ms'
AS $$
DECLARE
    left_out jsonb;
    footing constant text := onceward.footing();
BEGIN
    IF patient THEN
        PERFORM set_config('lock_timeout', '0', true);
    END IF;
    -- Prune takes it alone, so that no record goes between the check below and the insert.
    PERFORM pg_advisory_xact_lock_shared('onceward.log'::regclass::oid::bigint);
    IF current_setting('fsync') = 'off' THEN
        RAISE object_not_in_prerequisite_state
        USING MESSAGE = 'PostgreSQL runs with fsync=off. Set fsync=on in its configuration';
    END IF;
    IF current_setting('synchronous_commit') IN ('off', 'local') THEN
        PERFORM set_config('synchronous_commit', 'on', true);
    END IF;

    FOR try IN 1..10 LOOP
        SELECT coalesce(jsonb_object_agg(write, verdict), '{}') INTO left_out
        FROM (
            SELECT p->>0 AS write, CASE
                WHEN last.log_id > (p->2)::bigint THEN CASE
                    WHEN EXISTS (
                        SELECT FROM onceward.log
                        WHERE destination = p->>1 AND log_id = (p->2)::bigint + 1
                          AND payload_digest = p->>4
                    ) THEN 'done' ELSE 'conflict' END
                WHEN p->>6 <> footing THEN 'moved'
                WHEN coalesce(last.payload_digest, '') <> p->>3
                  OR (SELECT head FROM onceward.streams WHERE stream = p->>1) > (p->2)::bigint
                    THEN 'conflict'
                WHEN p->>5 IS NOT NULL AND (
                    SELECT NOT ended AND expires_at > clock_timestamp()
                    FROM onceward.leases WHERE epoch = (p->>5)::bigint
                ) IS NOT TRUE THEN 'fenced'
            END AS verdict
            FROM jsonb_array_elements(batch->'parts') p
            LEFT JOIN LATERAL (
                SELECT log_id, payload_digest FROM onceward.log
                WHERE destination = p->>1 ORDER BY log_id DESC LIMIT 1
            ) last ON true
            OFFSET 0  -- keeps the verdict from being worked out twice
        ) judged
        WHERE verdict IS NOT NULL;

        BEGIN
            -- Every writer inserts in the same order, so two batches do not deadlock.
            INSERT INTO onceward.log (
                event_id, effect_id, log_id, producer_id, schema_version, session_epoch,
                destination, route_status, issued_at, payload_digest, payload
            )
            SELECT (e->>1)::uuid, e->>2, (e->3)::bigint, e->>4, (e->5)::integer, (e->6)::bigint,
                   e->>7, e->>8, timestamptz 'epoch' + (e->9)::bigint * interval '1 microsecond',
                   e->>10, convert_to(e->>11, 'UTF8')
            FROM jsonb_array_elements(batch->'envelopes') e
            WHERE NOT left_out ? (e->>0)
            ORDER BY (e->>7) COLLATE "C", 3;
            EXIT;
        EXCEPTION WHEN unique_violation THEN
            -- Another writer got there first. Its records are visible now, but to a snapshot.
            IF current_setting('transaction_isolation') <> 'read committed' AND patient THEN
                RAISE serialization_failure
                USING MESSAGE = 'could not serialize access: another writer has added to the stream';
            END IF;
            IF try = 10 THEN RAISE; END IF;
        END;
    END LOOP;

    INSERT INTO onceward.streams (
        stream, head, opened_at, app, label, code, state, owner, due_at, held_at, blocked, place,
        topic
    )
    SELECT r->>1, (r->2)::bigint, to_timestamp((r->3)::float8), r->>4, r->>5, r->>6, r->>7,
           (r->>8)::bigint, to_timestamp((r->>9)::float8), to_timestamp((r->>10)::float8),
           (r->11)::boolean, (r->>12)::bigint, r->>13
    FROM jsonb_array_elements(batch->'rows') r
    WHERE NOT left_out ? (r->>0)
    ON CONFLICT (stream) DO UPDATE
    SET head = excluded.head, label = excluded.label, code = excluded.code,
        state = excluded.state, owner = excluded.owner, due_at = excluded.due_at,
        held_at = excluded.held_at, blocked = excluded.blocked, place = excluded.place,
        topic = excluded.topic, app = excluded.app, lost = 0, fault = NULL,
        app_notice_at = NULL, ledger_notice_at = NULL
    WHERE streams.head <= excluded.head;

    IF batch->'wakes' <> '[]' THEN
        UPDATE onceward.streams SET due_at = clock_timestamp(), blocked = false
        WHERE owner IS NULL AND stream = ANY (ARRAY(
            SELECT w->>1 FROM jsonb_array_elements(batch->'wakes') w WHERE NOT left_out ? (w->>0)
        ));
    END IF;

    -- The first commit may never have reached a standby, and only one that writes waits for that.
    IF left_out @? '$.* ? (@ == "done")' THEN
        UPDATE onceward.streams SET head = head WHERE stream = (
            SELECT p->>1 FROM jsonb_array_elements(batch->'parts') p
            WHERE left_out->>(p->>0) = 'done' LIMIT 1
        );
    END IF;
    RETURN left_out || jsonb_build_object('footing', footing);
END
$$;

-- What follows the given places in some streams. One with nothing new has a row too, so that its
-- indexed length, and the seal at the place last seen, are checked all the same.
CREATE FUNCTION onceward.read(heads jsonb, most bigint) RETURNS TABLE (
    stream text, head bigint, seal text,
    event_id text, effect_id text, log_id bigint, producer_id text, schema_version integer,
    session_epoch bigint, destination text, route_status text, issued_at bigint,
    payload_digest text, payload bytea
)
LANGUAGE plpgsql STABLE
-- Until the log has statistics, the planner expects so many rows that it would compile each read.
SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off
SET plan_cache_mode = force_generic_plan
AS $$
#variable_conflict use_column
BEGIN
    RETURN QUERY
    SELECT asked.key, (SELECT head FROM onceward.streams WHERE stream = asked.key),
           CASE WHEN asked.value::bigint = 0 THEN '' ELSE (
               SELECT payload_digest FROM onceward.log
               WHERE destination = asked.key AND log_id = asked.value::bigint
           ) END,
           event_id::text, effect_id, log_id, producer_id, schema_version, session_epoch,
           destination::text, route_status,
           CASE WHEN issued_at BETWEEN 'epoch' AND '9999-01-01Z'
                THEN extract(epoch FROM issued_at) * 1000000 ELSE 0 END::bigint,
           payload_digest, payload
    FROM jsonb_each(heads) asked
    LEFT JOIN LATERAL (
        SELECT * FROM onceward.log
        WHERE destination = asked.key AND log_id > asked.value::bigint
        ORDER BY log_id LIMIT most
    ) log ON true
    ORDER BY asked.key, log_id;
END
$$;

-- Ends expired leases, and frees the messages that they held and the work of one app, or of all.
CREATE FUNCTION onceward.reap(for_app text, moment timestamptz) RETURNS bigint
LANGUAGE plpgsql
SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off
AS $$
DECLARE
    freed bigint;
BEGIN
    UPDATE onceward.leases SET ended = true WHERE epoch IN (
        SELECT epoch FROM onceward.leases
        WHERE NOT ended AND expires_at <= moment FOR UPDATE SKIP LOCKED
    );

    -- Recording that an attempt was lost takes no tool, so any worker may.
    UPDATE onceward.streams
    SET owner = NULL, due_at = moment, lost = lost + 1,
        app_notice_at = CASE WHEN held_at IS NOT NULL THEN moment END,
        ledger_notice_at = CASE WHEN held_at IS NOT NULL THEN moment END,
        code = CASE WHEN stream LIKE 'effect:%' THEN 'loss' ELSE code END
    WHERE stream = ANY (ARRAY(
        -- Only the gaps between living leases: nearly all dead rows that await vacuum are theirs.
        SELECT stream FROM (
            SELECT lag(epoch, 1, 0::bigint) OVER (ORDER BY epoch) AS above, epoch AS below
            FROM (SELECT epoch FROM onceward.leases WHERE NOT ended
                  UNION ALL SELECT 9223372036854775807) living
        ) gaps, LATERAL (
            SELECT stream FROM onceward.streams
            WHERE owner > above AND owner < below
              AND (for_app IS NULL OR app = for_app OR app LIKE 'bus:%')
              AND NOT EXISTS (SELECT FROM onceward.leases WHERE epoch = owner AND NOT ended)
            FOR UPDATE SKIP LOCKED
        ) orphans
    ));
    GET DIAGNOSTICS freed = ROW_COUNT;
    RETURN freed;
END
$$;

-- Reaps, and hands out work that is due. What is handed out comes due again after `lease`, in case
-- its taker dies before it has written anything.
CREATE FUNCTION onceward.sweep(for_app text, codes text[], lease interval, most integer)
RETURNS SETOF text
LANGUAGE plpgsql
SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off
AS $$
DECLARE
    moment constant timestamptz := clock_timestamp();
BEGIN
    PERFORM onceward.reap(for_app, moment);

    RETURN QUERY
    UPDATE onceward.streams SET due_at = moment + lease WHERE stream IN (
        SELECT stream FROM onceward.streams
        WHERE app = for_app AND due_at <= moment AND place IS NULL AND code = ANY (codes)
        ORDER BY due_at LIMIT most FOR UPDATE SKIP LOCKED
    )
    RETURNING stream;
END
$$;
