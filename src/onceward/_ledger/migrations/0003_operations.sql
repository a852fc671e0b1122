-- When each tool's hook next lists its provider's records. Losing a row only costs one more listing.
CREATE TABLE onceward.listings (
    app text NOT NULL,
    tool text NOT NULL,
    due_at timestamptz NOT NULL,
    done_at timestamptz,  -- when the last one that was compared to its end began
    failure text,  -- why the last one was not
    PRIMARY KEY (app, tool)
);

-- Each tool's types, as its workers last told them. Forms use them, and workers check all the same.
CREATE TABLE onceward.tool_types (
    app text NOT NULL,
    tool text NOT NULL,
    types json NOT NULL,
    PRIMARY KEY (app, tool)
);

-- How far the search index has taken in each stream. An append needs to know nothing of it, and
-- what is left to do shows in the same snapshot as the records, whatever the order of commits.
-- The index is on a flag and not on `head`, so that an append can still update its row in place.
ALTER TABLE onceward.streams
ADD COLUMN searched bigint NOT NULL DEFAULT 0,
ADD COLUMN unsearched boolean GENERATED ALWAYS AS (
    searched < head AND (stream ^@ 'effect:' OR stream ^@ 'workflow:')
) STORED;
CREATE INDEX streams_unsearched ON onceward.streams (opened_at) WHERE unsearched;

CREATE TABLE onceward.search (
    only_row boolean PRIMARY KEY DEFAULT true CHECK (only_row),
    revision bigint NOT NULL DEFAULT 0,  -- a change to the entries holds only if none came between
    key text,  -- the version of the ledger's key from which that of the hashes derives
    rebuilt_to text COLLATE "C"  -- during a rebuild, the last stream that it has passed
);
INSERT INTO onceward.search DEFAULT VALUES;

-- The search index, which says where to look. It can be rebuilt.
CREATE TABLE onceward.search_entries (
    head bigint NOT NULL,
    begun_at timestamptz NOT NULL,  -- of the workflow, or of the key's latest effect
    secrets integer NOT NULL,  -- how many were known, and so left out
    stream text COLLATE "C" PRIMARY KEY,
    app text NOT NULL,
    gap text CHECK (gap IN ('unverified', 'partial')),
    terms bigint[] NOT NULL  -- keyed hashes of its values
);
CREATE INDEX search_terms ON onceward.search_entries USING gin (terms)
WITH (gin_pending_list_limit = 512);
CREATE INDEX search_newest ON onceward.search_entries (begun_at);
CREATE INDEX search_gaps ON onceward.search_entries (gap, begun_at) WHERE gap IS NOT NULL;

-- The streams that are still to be taken in: those that have changed, newest first, and then
-- those that a rebuild has not reached.
CREATE FUNCTION onceward.search_backlog(most integer)
RETURNS TABLE (name text, length bigint, rebuilds boolean)
LANGUAGE plpgsql STABLE
SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off
AS $$
DECLARE
    passed constant text COLLATE "C" := (SELECT rebuilt_to FROM onceward.search);
    taken bigint;
    kind text COLLATE "C";
BEGIN
    RETURN QUERY SELECT stream::text, head, false FROM onceward.streams
    WHERE unsearched ORDER BY opened_at DESC LIMIT most;

    FOREACH kind IN ARRAY ARRAY['effect', 'workflow'] LOOP
        GET DIAGNOSTICS taken = ROW_COUNT;
        most := most - taken;
        EXIT WHEN passed IS NULL;
        RETURN QUERY SELECT stream::text, head, true FROM onceward.streams
        WHERE stream > greatest(passed, kind || ':') AND stream < kind || ';'
        ORDER BY stream LIMIT most;
    END LOOP;
END
$$;

-- Replaces entries, unless the index has changed since the revision `seen`. So an entry that was
-- made before a value was marked secret, or pruned, never replaces one that was made after.
--
-- entries: [stream, head, time, secrets, app, gap, terms]
-- heads:   for each stream that is done with, how many records it had before it was read
CREATE FUNCTION onceward.search_write(seen bigint, passed text, entries jsonb, heads jsonb)
RETURNS boolean
LANGUAGE plpgsql
SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off
SET plan_cache_mode = force_generic_plan
AS $$
BEGIN
    UPDATE onceward.search SET revision = seen + 1, rebuilt_to = passed WHERE revision = seen;
    IF NOT FOUND THEN
        RETURN false;
    END IF;
    -- What a crash forgets is only taken in again.
    PERFORM set_config('synchronous_commit', 'off', true);

    INSERT INTO onceward.search_entries (stream, head, begun_at, secrets, app, gap, terms)
    SELECT e->>0, (e->1)::bigint, to_timestamp((e->2)::float8), (e->3)::integer, e->>4, e->>5,
           (e->>6)::bigint[]
    FROM jsonb_array_elements(entries) e
    ON CONFLICT (stream) DO UPDATE
    SET head = excluded.head, begun_at = excluded.begun_at, secrets = excluded.secrets,
        app = excluded.app, gap = excluded.gap, terms = excluded.terms;

    -- Last, and with no waiting, so that it keeps no append waiting for long.
    UPDATE onceward.streams SET searched = (heads->stream)::bigint WHERE stream = ANY (ARRAY(
        SELECT stream FROM onceward.streams
        WHERE stream = ANY (ARRAY(SELECT jsonb_object_keys(heads)))
          AND searched <> (heads->stream)::bigint
        FOR NO KEY UPDATE SKIP LOCKED
    ));
    RETURN true;
END
$$;

-- The newest streams that have any of these terms. A term that many have is met soon among the
-- latest entries, which spares sorting all that have it.
CREATE FUNCTION onceward.search_hits(sought bigint[], for_app text, most integer) RETURNS text[]
LANGUAGE plpgsql STABLE
SET enable_seqscan = off SET jit = off
AS $$
DECLARE
    hits text[];
BEGIN
    hits := ARRAY(
        SELECT stream FROM (
            SELECT * FROM onceward.search_entries ORDER BY begun_at DESC LIMIT 5000
        ) latest
        WHERE terms && sought AND (for_app IS NULL OR app = for_app)
        ORDER BY begun_at DESC LIMIT most
    );
    IF cardinality(hits) = most THEN
        RETURN hits;
    END IF;
    RETURN ARRAY(
        WITH holders AS MATERIALIZED (
            SELECT stream, begun_at FROM onceward.search_entries
            WHERE terms && sought AND (for_app IS NULL OR app = for_app)
        )
        SELECT stream FROM holders ORDER BY begun_at DESC LIMIT most
    );
END
$$;
