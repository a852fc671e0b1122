-- name: prune_allowed
SELECT has_table_privilege('onceward.log', 'DELETE')
   AND has_table_privilege('onceward.streams', 'DELETE')
   AND has_table_privilege('onceward.leases', 'DELETE')

-- name: prune_firsts
SELECT stream, (SELECT min(log_id) FROM onceward.log WHERE destination = stream)
FROM unnest(%(streams)s::text[]) stream

-- name: prune_copy
-- The records of some streams up to their heads, in order, from a place on. If that place were
-- compared as a row, the scan of each earlier stream would pass all the streams in between.
SELECT event_id::text, effect_id, log_id, producer_id, schema_version, session_epoch,
       coalesce(sealed_as, destination), route_status, (extract(epoch FROM issued_at) * 1000000)::bigint,
       payload_digest, payload
FROM jsonb_each(%(heads)s::jsonb) head, LATERAL (
    SELECT * FROM onceward.log
    WHERE destination = head.key AND log_id <= (head.value->0)::bigint
      AND log_id > CASE WHEN head.key = %(stream)s THEN %(log_id)s ELSE 0 END
    ORDER BY log_id LIMIT %(most)s
) log
WHERE head.key COLLATE "C" >= %(stream)s
ORDER BY log.destination, log_id LIMIT %(most)s

-- name: prune_unindex
-- The revision goes first, so that nobody who has read the earlier records can index them after.
SET TRANSACTION ISOLATION LEVEL READ COMMITTED;
SET LOCAL enable_seqscan = off;
SET LOCAL jit = off;
UPDATE onceward.search SET revision = revision + 1;
DELETE FROM onceward.search_entries
WHERE stream = ANY (ARRAY(SELECT jsonb_object_keys(%(heads)s::jsonb)))
  AND head < (%(heads)s::jsonb->stream->0)::bigint

-- name: prune_behind
-- Only what lies behind a remainder that this very server has.
WITH gone AS (
    DELETE FROM onceward.log WHERE ctid = ANY (ARRAY(
        SELECT earlier.ctid FROM jsonb_each(%(heads)s::jsonb) head, LATERAL (
            SELECT ctid FROM onceward.log
            WHERE destination = head.key AND log_id < (head.value->0)::bigint OFFSET 0
        ) earlier
        WHERE head.value->>1 = (
            SELECT payload_digest FROM onceward.log
            WHERE destination = head.key AND log_id = (head.value->0)::bigint
              AND route_status = 'pruned'
        )
    )) RETURNING 1
)
SELECT count(*) FROM gone

-- name: prune_forget
-- Sent as one message, so that no pause of the client can keep the lock. Every append shares that
-- lock: none is between its check and its insert while a stream goes.
SET TRANSACTION ISOLATION LEVEL READ COMMITTED;
SET LOCAL lock_timeout = '150ms';
SET LOCAL enable_seqscan = off;
SET LOCAL jit = off;
UPDATE onceward.search SET revision = revision + 1;
SELECT pg_advisory_xact_lock('onceward.log'::regclass::oid::bigint);
WITH unmoved AS (
    SELECT head.key FROM jsonb_each(%(heads)s::jsonb) head
    WHERE ARRAY[head.value->>1] = ARRAY(
        SELECT payload_digest FROM onceward.log WHERE destination = head.key LIMIT 2
    )
), unindexed AS (
    DELETE FROM onceward.search_entries WHERE stream = ANY (ARRAY(SELECT key FROM unmoved))
), unlisted AS (
    DELETE FROM onceward.streams WHERE stream = ANY (ARRAY(SELECT key FROM unmoved))
)
DELETE FROM onceward.log WHERE destination = ANY (ARRAY(SELECT key FROM unmoved))
RETURNING destination

-- name: prune_leases
-- A lease that is not there counts as having ended just now, which errs safely.
WITH old AS (
    SELECT epoch FROM onceward.leases
    WHERE epoch > %(after)s AND ended AND expires_at < to_timestamp(%(cutoff)s)
      AND NOT EXISTS (SELECT FROM onceward.streams WHERE owner = epoch)
    ORDER BY epoch LIMIT %(most)s
), gone AS (
    DELETE FROM onceward.leases WHERE %(really)s AND epoch = ANY (ARRAY(SELECT epoch FROM old))
)
SELECT count(*), max(epoch) FROM old

-- name: arrival_bodies
SELECT id, body FROM onceward.arrivals
