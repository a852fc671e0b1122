-- name: testimony
-- The leases are searched only after a change of run.
WITH latest AS (SELECT * FROM onceward.runs ORDER BY number DESC LIMIT 1),
left_behind AS (
    SELECT l.witness, extract(epoch FROM l.expires_at) * 1000000 > latest.stamped AS to_the_end
    FROM latest JOIN onceward.leases l USING (run)
    WHERE (SELECT run <> onceward.run() FROM latest)
    UNION SELECT witness, true FROM latest WHERE run <> onceward.run()
)
SELECT onceward.run(), (SELECT run FROM latest),
       (SELECT coalesce(extract(epoch FROM max(issued_at)) * 1000000, 0)::bigint FROM onceward.log
        WHERE destination = 'brakes' AND route_status = 'quarantined'),
       (SELECT coalesce(jsonb_object_agg(run, stamped), '{}') FROM onceward.runs
        WHERE run = ANY (%(runs)s::text[] || (SELECT run FROM latest))),
       ARRAY(SELECT witness FROM left_behind WHERE to_the_end),
       ARRAY(SELECT DISTINCT split_part(witness, ':', 1) FROM left_behind),
       ARRAY(SELECT split_part(entry, '/', 2) FROM latest, unnest(vouched) entry
             WHERE split_part(entry, '/', 1) = onceward.run())

-- name: missing_records
-- A record is gone, and not lost, if its stream goes on behind it or a prune has forgotten streams.
SELECT r->>0 FROM jsonb_array_elements(%(records)s::jsonb) r
WHERE NOT coalesce(
    (SELECT right(payload_digest, length(r->>2)) = r->>2 FROM onceward.log
     WHERE destination = r->>0 AND log_id = (r->1)::bigint),
    (SELECT head >= (r->1)::bigint FROM onceward.streams WHERE stream = r->>0),
    false
) AND NOT EXISTS (
    SELECT FROM onceward.log
    WHERE destination > 'forgotten:' AND destination < 'forgotten;'
      AND extract(epoch FROM issued_at) * 1000000 >= (r->3)::bigint
)

-- name: vouch
UPDATE onceward.runs
SET vouched = vouched || ARRAY(SELECT %(run)s || '/' || unnest(%(witnesses)s::text[]))
WHERE run = %(latest)s AND set_config('synchronous_commit', 'off', true) = 'off'

-- name: stamp
INSERT INTO onceward.runs (number, stamped, run, witness)
SELECT coalesce((SELECT max(number) FROM onceward.runs WHERE run <> %(run)s), 0) + 1,
       extract(epoch FROM clock_timestamp()) * 1000000, %(run)s, %(witness)s
WHERE onceward.run() = %(run)s AND set_config('synchronous_commit', CASE
    WHEN NOT %(durably)s THEN 'off'
    WHEN current_setting('synchronous_commit') IN ('off', 'local') THEN 'on'
    ELSE current_setting('synchronous_commit')
END, true) IS NOT NULL
ON CONFLICT (run) DO UPDATE
SET number = excluded.number, stamped = greatest(runs.stamped + 1, excluded.stamped),
    witness = excluded.witness
WHERE runs.stamped >= %(after)s
RETURNING stamped

-- name: sign_lease
-- It does not wait for the disk: the commit of any intent comes after it.
UPDATE onceward.leases SET run = %(run)s, witness = %(witness)s
WHERE epoch = %(epoch)s AND onceward.run() = %(run)s
  AND set_config('synchronous_commit', 'off', true) = 'off'

-- name: living_witnesses
SELECT witness FROM onceward.leases WHERE NOT ended AND witness IS NOT NULL

-- name: server_start
SELECT pg_postmaster_start_time()

-- name: witness_exists
SELECT to_regclass('onceward_witness') IS NOT NULL

-- name: witness_create
SELECT pg_advisory_xact_lock(hashtext('onceward_witness'));
CREATE TABLE IF NOT EXISTS onceward_witness (
    ledger uuid, slot text, mark text NOT NULL, PRIMARY KEY (ledger, slot)
)

-- name: witness_read
SELECT mark FROM onceward_witness WHERE ledger = %(ledger)s

-- name: witness_write
INSERT INTO onceward_witness SELECT %(ledger)s, %(slot)s, %(mark)s
WHERE set_config('synchronous_commit', CASE WHEN %(durably)s THEN 'on' ELSE 'off' END, true) <> ''
ON CONFLICT (ledger, slot) DO UPDATE SET mark = excluded.mark

-- name: witness_drop
DELETE FROM onceward_witness WHERE ledger = %(ledger)s AND mark = ANY (%(marks)s::text[])
