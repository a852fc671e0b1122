"""Stores the caller's tenant with each DBOS workflow, which a queue or a recovery would lose.

DBOS has no public hook at a workflow's start, so this wraps the function that drafts its row.
"""

import functools
from typing import Any

from dbos import WorkflowStatus, _core

from .._app.tenants import ambient

ATTRIBUTE = "onceward.tenant"


def tenant_of(status: WorkflowStatus) -> str | None:
    return (status.attributes or {}).get(ATTRIBUTE)


@functools.cache
def install() -> None:
    draft = _core._assemble_workflow_status

    @functools.wraps(draft)
    def with_tenant(*args: Any, **kwargs: Any) -> Any:
        row = draft(*args, **kwargs)
        if tenant := ambient.get():
            row["attributes"] = {**(row["attributes"] or {}), ATTRIBUTE: tenant}
        return row

    _core._assemble_workflow_status = with_tenant
