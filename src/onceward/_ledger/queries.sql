-- name: append
SELECT onceward.append(%(batch)s::jsonb, knows => $VERSION)

-- name: append_in_transaction
SELECT onceward.append(%(batch)s::jsonb, patient => true, knows => $VERSION)::text
FROM onceward.ledger WHERE id = %(ledger)s::uuid

-- name: read
SELECT * FROM onceward.read(%(heads)s::jsonb, %(most)s::bigint)

-- name: read_restated
-- The same, where a place of -1 stands for the one before the stream's latest restatement.
SELECT * FROM onceward.read((
    SELECT jsonb_object_agg(key, CASE WHEN value::bigint >= 0 THEN value::bigint ELSE coalesce((
        SELECT log_id - 1 FROM onceward.log
        -- An expression, so that no plan expects few of them, and sorts the whole stream.
        WHERE destination = key AND CASE route_status WHEN 'restated' THEN true END
        ORDER BY log_id DESC LIMIT 1
    ), 0) END)
    FROM jsonb_each(%(heads)s::jsonb)
), %(most)s::bigint)

-- name: before_last
SELECT log_id, payload_digest FROM onceward.log WHERE destination = %(stream)s
ORDER BY log_id DESC OFFSET %(last)s LIMIT 1

-- name: open_lease
INSERT INTO onceward.leases (expires_at)
VALUES (clock_timestamp() + %(seconds)s * interval '1 second')
RETURNING epoch, extract(epoch FROM clock_timestamp())::float8, onceward.footing($VERSION),
          extract(epoch FROM expires_at)::float8, NULL

-- name: renew_lease
-- It does not wait for the disk. A renewal lost in a crash only ends the lease early, and no
-- attempt is taken to have ended before the time in its own sealed record.
WITH renewed AS (
    UPDATE onceward.leases SET expires_at = clock_timestamp() + %(seconds)s * interval '1 second'
    WHERE epoch = %(epoch)s AND NOT ended AND extract(epoch FROM expires_at)::float8 >= %(known)s
      AND set_config('synchronous_commit', 'off', true) = 'off'
    RETURNING epoch, expires_at
)
SELECT epoch, extract(epoch FROM clock_timestamp())::float8, onceward.footing($VERSION),
       extract(epoch FROM expires_at)::float8,
       (SELECT extract(epoch FROM expires_at)::float8 FROM onceward.leases WHERE epoch = %(epoch)s)
FROM (VALUES (1)) one LEFT JOIN renewed ON true

-- name: origin
SELECT noted.place, noted.timeline, noted.synchronous,
       here.place, here.timeline, current_setting('synchronous_standby_names') <> '',
       extract(epoch FROM coalesce(
           seen_at, (SELECT min(applied_at) FROM onceward.migrations)
       ))::float8, onceward.footing($VERSION)
FROM onceward.whereabouts() here LEFT JOIN onceward.origin noted ON true

-- name: adopt_origin
-- It does not wait for the disk: if it is lost, the same change is only noticed again.
INSERT INTO onceward.origin (place, timeline, synchronous, seen_at)
SELECT %(place)s::text, %(timeline)s::text, %(synchronous)s, clock_timestamp()
WHERE onceward.footing($VERSION) ^@ (%(server)s || '|')
  AND set_config('synchronous_commit', 'off', true) = 'off'
ON CONFLICT (only_row) DO UPDATE
SET place = excluded.place, timeline = excluded.timeline, synchronous = excluded.synchronous,
    seen_at = CASE WHEN %(stayed)s THEN excluded.seen_at ELSE origin.seen_at END

-- name: unfinished
SELECT stream FROM onceward.streams
WHERE stream > %(after)s AND CASE
    WHEN stream LIKE 'workflow:%%' THEN state NOT IN ('committed', 'aborted', 'residue')
    ELSE stream LIKE 'effect:%%' AND (num_nonnulls(owner, due_at, held_at) > 0 OR topic ^@ 'queued:')
END
ORDER BY stream LIMIT %(most)s

-- name: wake_deferred
UPDATE onceward.streams SET due_at = clock_timestamp() WHERE stream IN (
    SELECT stream FROM onceward.streams
    WHERE app = %(app)s AND due_at > now() AND place IS NULL AND topic = 'pause'
    FOR UPDATE SKIP LOCKED
)

-- name: advertise
UPDATE onceward.leases SET app = %(app)s, codes = %(codes)s
WHERE epoch = %(epoch)s AND set_config('synchronous_commit', 'off', true) = 'off'

-- name: end_lease
UPDATE onceward.leases SET ended = true, expires_at = least(expires_at, clock_timestamp())
WHERE epoch = %(epoch)s

-- name: expiry
-- Ending it here makes the answer final: a renewal either came first or will find it ended.
WITH ending AS (
    UPDATE onceward.leases SET ended = true
    WHERE epoch = %(epoch)s AND NOT ended AND expires_at <= clock_timestamp()
    RETURNING epoch
)
SELECT CASE WHEN ended IS NOT FALSE OR EXISTS (SELECT FROM ending)
            THEN extract(epoch FROM coalesce(expires_at, clock_timestamp()))::float8 END
FROM (VALUES (1)) one LEFT JOIN onceward.leases ON epoch = %(epoch)s

-- name: sweep
SELECT name, coalesce((SELECT label FROM onceward.streams WHERE stream = name), '')
FROM onceward.sweep(%(app)s, %(codes)s, %(seconds)s * interval '1 second', %(most)s::integer) name

-- name: postpone
UPDATE onceward.streams
SET due_at = to_timestamp(%(due_at)s), fault = %(fault)s,
    app_notice_at = NULL, ledger_notice_at = NULL,
    held_at = CASE WHEN %(fault)s::text IS NULL THEN held_at ELSE least(held_at, now()) END
WHERE stream = %(stream)s

-- name: revisit
UPDATE onceward.streams SET due_at = clock_timestamp()
WHERE app = %(app)s AND code = ANY (%(codes)s) AND held_at IS NOT NULL AND due_at IS NULL
  AND topic IS DISTINCT FROM 'residue' AND topic IS DISTINCT FROM 'approval'

-- name: retry_mishaps
UPDATE onceward.streams SET due_at = clock_timestamp() WHERE stream IN (
    SELECT stream FROM onceward.streams
    WHERE app || '' = %(app)s AND code = ANY (%(codes)s) AND coalesce(topic, '') = 'mishap'
      AND held_at IS NOT NULL AND owner IS NULL
    FOR UPDATE SKIP LOCKED
)

-- name: held
SELECT stream, fault, extract(epoch FROM least(held_at, now()))::float8
FROM onceward.streams
WHERE held_at IS NOT NULL AND (%(app)s::text IS NULL OR app = %(app)s) AND app NOT LIKE 'bus:%%'
  AND (topic IS DISTINCT FROM 'residue' OR fault IS NOT NULL)
  AND (held_at <= clock_timestamp() OR due_at IS NOT NULL OR owner IS NOT NULL AND owner NOT IN (
      SELECT epoch FROM onceward.leases WHERE NOT ended AND expires_at > clock_timestamp()
  ))
ORDER BY held_at, stream

-- name: due_after
SELECT stream FROM onceward.streams
WHERE app = %(app)s AND due_at > to_timestamp(%(time)s) AND place IS NULL AND state = 'open'
  AND stream || '' > %(after)s  -- an expression, so that no plan walks the primary key
ORDER BY stream || '' LIMIT %(most)s

-- name: listing
SELECT * FROM (
    SELECT app, CASE WHEN stream ^@ 'workflow:' THEN stream ELSE label END AS id,
           CASE WHEN blocked OR held_at <= clock_timestamp() AND topic IS DISTINCT FROM 'residue'
                THEN 'held'
                WHEN state = 'open' AND topic ^@ 'queued:' THEN 'waiting' ELSE state END AS state,
           extract(epoch FROM opened_at)::float8 AS opened, stream
    FROM onceward.streams
    WHERE label IS NOT NULL AND (%(app)s::text IS NULL OR app = %(app)s)
) listed
WHERE %(state)s::text IS NULL OR state = %(state)s
ORDER BY opened DESC, id LIMIT %(most)s

-- name: apps_with
-- Hops from app to app along the primary key. No app's name has a #, and '$' follows '#'.
WITH RECURSIVE apps(app) AS (
    SELECT '' COLLATE "C"
    UNION ALL
    SELECT (SELECT split_part(substr(stream, 10), '#', 1) FROM onceward.streams
            WHERE stream > 'workflow:' || CASE app.app WHEN '' THEN '' ELSE app.app || '$' END
              AND stream < 'workflow;' ORDER BY stream LIMIT 1)
    FROM apps app WHERE app.app IS NOT NULL
)
SELECT app FROM apps WHERE (
    SELECT true FROM onceward.streams WHERE stream = 'workflow:' || apps.app || '#' || %(digest)s
)
ORDER BY app

-- name: stream_names
-- Hops along the log's key. Without statistics, as after a restore, DISTINCT would read it all.
WITH RECURSIVE logged(name) AS (
    (SELECT destination FROM onceward.log WHERE destination > %(after)s ORDER BY 1 LIMIT 1)
    UNION ALL
    SELECT next.* FROM logged, LATERAL (
        SELECT destination FROM onceward.log WHERE destination > name ORDER BY 1 LIMIT 1
    ) next
)
(SELECT name FROM logged LIMIT %(most)s)
UNION
(SELECT stream FROM onceward.streams WHERE stream > %(after)s ORDER BY 1 LIMIT %(most)s)
ORDER BY 1 LIMIT %(most)s

-- name: named
SELECT stream FROM onceward.streams WHERE stream ^@ %(start)s

-- name: indexed
SELECT stream FROM onceward.streams WHERE stream = ANY (%(streams)s)

-- name: places
-- For each stream, how far it goes, and its seal at the place asked for.
SELECT asked.key,
       coalesce((SELECT max(log_id) FROM onceward.log WHERE destination = asked.key), 0),
       (SELECT payload_digest FROM onceward.log
        WHERE destination = asked.key AND log_id = asked.value::bigint)
FROM jsonb_each(%(heads)s::jsonb) asked

-- name: server
-- On Neon a commit waits for its safekeepers, as for a standby. Anybody can SET a name like theirs,
-- but pg_settings lists it only if a loaded module defines it.
SELECT current_setting('server_version_num')::integer, current_setting('server_encoding'),
       CASE WHEN current_setting('fsync') = 'off' THEN
                CASE WHEN current_setting('synchronous_standby_names') <> '' AND EXISTS (
                    SELECT FROM pg_settings WHERE name = 'neon.safekeepers' AND setting <> ''
                ) THEN 'neon' ELSE 'memory' END
            WHEN version() LIKE '%-darwin%'
             AND current_setting('wal_sync_method') <> 'fsync_writethrough' THEN 'drive cache'
            ELSE 'disk' END

-- name: identity
SELECT id::text FROM onceward.ledger

-- name: keys
SELECT version, fingerprint FROM onceward.keys WHERE version > 0

-- name: vault_keys
-- The versions of a vault's key are kept as negative numbers, beside those of the key file.
SELECT -version, fingerprint FROM onceward.keys WHERE version < 0

-- name: add_vault_key
INSERT INTO onceward.keys VALUES (-%(version)s::integer, %(fingerprint)s) ON CONFLICT DO NOTHING

-- name: wrapped_keys
SELECT version, keys FROM onceward.wrapped_keys

-- name: add_wrapped_keys
INSERT INTO onceward.wrapped_keys VALUES (%(version)s, %(keys)s)

-- name: add_key
INSERT INTO onceward.keys VALUES (%(version)s, %(fingerprint)s) ON CONFLICT DO NOTHING

-- name: backend
SELECT pg_backend_pid()

-- name: listen
LISTEN onceward

-- name: notify
SELECT count(pg_notify('onceward', topic)) FROM unnest(%(topics)s::text[]) topic
