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
