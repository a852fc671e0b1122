import subprocess
import sys

OPTIONAL = ("langchain", "langgraph", "pydantic_ai", "agents", "openai", "temporalio", "dbos")
OPTIONAL += ("django", "sqlalchemy", "psycopg2", "celery", "IPython")
OPTIONAL += ("stripe", "mcp", "onceward.integrations.", "onceward.connectors.")


def test_importing_onceward_loads_no_framework_engine_or_connector():
    code = "import sys, onceward, onceward.connectors, onceward.integrations; print(*sys.modules)"

    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()

    assert "onceward._app.app" in loaded
    assert [name for name in loaded if name.startswith(OPTIONAL)] == []
