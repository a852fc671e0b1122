-- The oldest schema version whose code can go on after this migration. Null stands for its own.
ALTER TABLE onceward.migrations ADD COLUMN oldest integer;

DROP FUNCTION onceward.append, onceward.footing;

-- What a worker has vetted before it sends: which run of which server holds which copy of the
-- ledger, whether commits wait for a standby, and the number of the brakes' records.
--
-- `knows` is the schema version that the caller was written for. Every write and every renewal of a
-- lease comes through here, so code that is too old can neither send nor keep its claims. Code of
-- version 2 does not say what it is. It takes this error's class for a server that is away.
CREATE FUNCTION onceward.footing(knows integer DEFAULT 2) RETURNS text
LANGUAGE plpgsql STABLE AS $$
DECLARE
    needed constant integer := (
        SELECT coalesce(oldest, version) FROM onceward.migrations
        WHERE version > knows AND coalesce(oldest, version) > knows ORDER BY version DESC LIMIT 1
    );
BEGIN
    IF needed IS NOT NULL THEN
        RAISE object_not_in_prerequisite_state
        USING SCHEMA = 'onceward', TABLE = 'migrations', MESSAGE = format(
            'The ledger has been migrated, and needs an Onceward that knows schema version %s. '
            'This one knows only up to %s, so it sends nothing. Upgrade Onceward.', needed, knows
        );
    END IF;
    RETURN concat(
        extract(epoch FROM pg_postmaster_start_time()), ' ',
        pg_relation_filepath('onceward.ledger'), ' ', (SELECT xmin FROM onceward.ledger),
        CASE WHEN current_setting('synchronous_standby_names') = '' THEN '|alone|'
             ELSE '|synchronous|' END,
        (SELECT max(log_id) FROM onceward.log WHERE destination = 'brakes')
    );
END
$$;

-- Appends a batch of writes. Returns its "footing", and the writes left out, each with the reason:
--   conflict  one of its streams does not end where the writer believed
--   fenced    the writer's lease is over
--   moved     the footing is not the one that the writer has vetted, or its last renewal is gone
--   done      this very write is in the log already, so the reply to its commit was lost
--
-- parts:     [write, stream, last log_id, last seal, first new seal, fencing epoch or null,
--             footing or null]
-- envelopes: [write, the ten fields in their order, payload]
-- rows:      [write, stream, head, time, app, label, code, state, owner, due_at, held_at, blocked,
--             place, topic]
-- wakes:     [write, stream]
-- renewal:   [epoch, until when it was last extended, whether one is known to be gone] or null
CREATE FUNCTION onceward.append(
    batch jsonb, patient boolean DEFAULT false, knows integer DEFAULT 2
) RETURNS jsonb
LANGUAGE plpgsql
-- A plan made while the tables were small must stay right when they are large.
SET enable_seqscan = off SET plan_cache_mode = force_generic_plan SET jit = off
-- A row that somebody's open transaction holds must not stall the rest of the batch.
SET lock_timeout = '250ms'
AS $$
DECLARE
    left_out jsonb;
    footing text;
    went_back boolean;
BEGIN
    IF patient THEN
        PERFORM set_config('lock_timeout', '0', true);
    END IF;
    -- Prune takes it alone, so that no record goes between the check below and the insert.
    PERFORM pg_advisory_xact_lock_shared('onceward.log'::regclass::oid::bigint);
    footing := onceward.footing(knows);
    -- A machine that is put back with its memory has the footing that it had.
    went_back := (batch->'renewal'->>2)::boolean OR (
        SELECT NOT ended AND extract(epoch FROM expires_at)::float8 < (batch->'renewal'->>1)::float8
        FROM onceward.leases WHERE epoch = (batch->'renewal'->>0)::bigint
    );

    -- Settings can change under an open connection. These are the rules of `check_server`.
    IF current_setting('fsync') = 'off' THEN
        -- Anybody can SET such a name, but it stays hidden unless a loaded module defines it.
        IF ('NO_SHOW_ALL' <> ALL (pg_settings_get_flags('neon.safekeepers'))
            AND current_setting('neon.safekeepers', true) <> ''
            AND current_setting('synchronous_standby_names') <> '') IS NOT TRUE
        THEN
            RAISE object_not_in_prerequisite_state
            USING MESSAGE = 'PostgreSQL runs with fsync=off. Set fsync=on in its configuration';
        END IF;
        PERFORM set_config('synchronous_commit', 'on', true);
    ELSIF version() LIKE '%-darwin%' AND current_setting('wal_sync_method') <> 'fsync_writethrough'
    THEN
        RAISE object_not_in_prerequisite_state
        USING MESSAGE = 'PostgreSQL runs on macOS. Set wal_sync_method=fsync_writethrough';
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
                WHEN p->>6 <> footing OR (went_back AND p->>6 IS NOT NULL) THEN 'moved'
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
