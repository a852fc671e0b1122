-- name: tool_types
SELECT types FROM onceward.tool_types WHERE app = %(app)s AND tool = %(tool)s

-- name: publish_tool_types
-- Writes nothing, and locks no row, where the types are as they were.
INSERT INTO onceward.tool_types (app, tool, types)
SELECT %(app)s, new.tool, new.types::json
FROM unnest(%(tools)s::text[], %(types)s::text[]) new(tool, types)
WHERE NOT EXISTS (
    SELECT FROM onceward.tool_types old
    WHERE old.app = %(app)s AND old.tool = new.tool AND old.types::text = new.types
)
ORDER BY new.tool
ON CONFLICT (app, tool) DO UPDATE SET types = excluded.types
