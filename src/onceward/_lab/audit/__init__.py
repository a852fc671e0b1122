"""What MCP servers say of their tools: the audit of one, and the census of many."""
