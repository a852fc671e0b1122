-- The keys of older payloads, encrypted under that of a newer version of a vault's key.
CREATE TABLE onceward.wrapped_keys (
    version integer NOT NULL,
    keys text NOT NULL
);

-- A workflow's stream was named after its id, which holds its business key. It is now named after
-- a digest of that. Its seals cover the old name, which stays until the record is pruned or erased.
ALTER TABLE onceward.log ADD COLUMN sealed_as text;

CREATE FUNCTION pg_temp.renamed(name text) RETURNS text LANGUAGE sql IMMUTABLE AS $$
    SELECT 'workflow:' || split_part(name, ':', 2) || '#' || left(encode(sha256(convert_to(
        substr(name, length('workflow:' || split_part(name, ':', 2) || ':') + 1), 'UTF8'
    )), 'hex'), 32)
$$;
UPDATE onceward.log SET sealed_as = destination, destination = pg_temp.renamed(destination)
WHERE destination ^@ 'workflow:';
UPDATE onceward.streams
SET stream = pg_temp.renamed(stream), label = substr(code, length('workflow:') + 1)
WHERE stream ^@ 'workflow:';
DROP FUNCTION pg_temp.renamed;

CREATE OR REPLACE FUNCTION onceward.read(heads jsonb, most bigint) RETURNS TABLE (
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
           coalesce(sealed_as, destination::text), route_status,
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
