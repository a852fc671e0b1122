"""Records a signal in the stream of its workflow, and in that of the one which runs that."""

from ..._core.records.identity import normal_text, workflow_stream
from ..._core.workflow import signals
from ..._core.workflow.signals import Sending
from ..._core.workflow.state import Workflow
from ..store import Store
from ..stream import Draft, Stream


async def send(store: Store, app: str, sending: Sending) -> bool:
    """False if it is a repeat."""
    stream = store.workflow(workflow_stream(app, sending.workflow_id))
    await store.refresh([stream])
    if not stream.head.log_id and (id := normal_text(sending.workflow_id)) != sending.workflow_id:
        return await send(store, app, sending._replace(workflow_id=id))
    outer: list[Stream[Workflow]] = []

    def decide(draft: Draft) -> bool | None:
        """None if it has turned out to be a part of another than was read."""
        workflow = draft.state(stream)
        record = signals.signalled(app, workflow, sending)
        if record and workflow.parent:
            if [workflow.parent] != [draft.state(one).id for one in outer]:
                return None
            draft.add(outer[0], signals.handed_on(workflow, draft.state(outer[0]), sending))
        draft.add(stream, record)
        return record is not None

    while (is_new := await store.change([stream, *outer], decide, fenced=False)) is None:
        outer = [store.workflow(workflow_stream(app, stream.state.parent or ""))]
        await store.refresh(outer)
    return is_new
