"""A tool's code in one worker: its requests travel to the provider, and meet faults."""

import asyncio

from onceward._core.effect.evidence import Reply
from onceward._lab.chaos.provider import Answer, Fault, Request
from onceward._runtime.early_answer import COMMIT_DELAY

from .plan import LAG, SEND_AFTER_FREEZE, SETTLES_IN, SLOW_THREAD, TIMEOUT

LATEST_LANDING = SETTLES_IN - LAG - 0.05  # after the call has ended, and still within the contract
HUNG_UP = Reply("unknown", "no reply")
SENDS = ("send", "complete")


class Tool:
    def __init__(self, site, contract):
        self.contract = contract
        self.undo_code = Tool(site, contract.undo) if contract.undo else None
        self._site = site

    def can(self, hook, live):
        return hook == "send" or getattr(self.contract, hook)

    def start(self, order, done):
        call = self._site.world.Call(self._site, self.contract, order, done)
        if order.hook in SENDS:
            self._site.faults.strike(self._site, self.contract.tool, "start")
        self._site.process.call_soon(call.begin)
        return call.cancel


class Call:
    def __init__(self, site, contract, order, done):
        self._site, self._contract, self._order, self._done = site, contract, order, done
        self._world, self._random = site.world, site.world.random
        self._clock = site.process.clock

    def cancel(self):
        if not self._world.plan.threads:
            self._site.process.call_soon(self._end, HUNG_UP, asyncio.CancelledError())

    def _end(self, reply, value=None):
        done, self._done = self._done, None
        if done:
            self._site.calls.pop(self, None)
            shortcut, value = self._order.shortcut, reply.result if value is None else value
            is_early = shortcut and shortcut.claim(reply)
            done(reply, value)
            if is_early:  # its function may be too slow to share the outcome's commit
                delay = self._random.choice([0, 0, 0, COMMIT_DELAY * 4 * self._random.random()])
                self._site.process.call_later(delay, shortcut.give, reply, value)

    def begin(self):
        if not self._order.may_start():
            return self._end(Reply("not_sent", "its lease had lapsed"))
        order, tool = self._order, self._contract.tool
        self._site.calls[self] = order.sent_id
        if order.hook in SENDS and not self._contract.read_only:
            self._world.judge.sending(tool, order)
        fault = self._site.faults.for_call(self._site, tool, order.hook)
        if fault == SEND_AFTER_FREEZE:
            self._site.process.freeze(self._random.uniform(1, 4))
            self._site.process.call_soon(self._leave, None)
        elif fault == SLOW_THREAD:
            self._site.process.call_later(self._random.uniform(TIMEOUT, 3), self._leave, None)
        else:
            self._leave(fault)

    def _late(self):
        """As late as the contract allows: with no `settles_in`, there is no bound."""
        most = 4.0 if self._contract.settles_in is None else LATEST_LANDING
        return most * self._random.choice([1, self._random.random()])

    def _leave(self, fault):
        delay = TIMEOUT + self._late() if fault == "slow request" else self._world.latency()
        self._expect(delay)
        self._clock.after(delay, self._arrive, fault)

    def _expect(self, delay):
        landings, id = self._world.landings, self._order.sent_id
        landings[id] = max(landings.get(id, 0), self._clock.now + delay)

    def _arrive(self, fault):
        tool, (hook, id, *_) = self._contract.tool, self._order
        sends = hook in SENDS and not self._contract.read_only
        if sends:
            answer = self._send(fault)
        elif fault in (Fault.REQUEST_LOST, Fault.ERROR_BEFORE, Fault.RATE_LIMIT):
            answer = None
        else:
            answer = self._look(hook, id)
            answer = None if fault in (Fault.REPLY_LOST, Fault.ERROR_AFTER) else answer
        reply = Reply("pending") if sends and fault == "pending" else self._read(answer)
        self._world.note(f"{self._site.process.name} {hook} {tool} {id}: {fault or ''} {answer}")
        slow = fault == "slow reply" or answer is None
        delay = self._random.uniform(0, 3) if slow else self._world.latency()
        self._site.process.call_later(delay, self._end, reply)

    def _look(self, hook, id):
        provider, tool, now = self._world.provider, self._contract.tool, self._clock.now
        return provider.lookup(now, tool, id) if hook == "lookup" else provider.void(now, id)

    def _request(self):
        tool, order = self._contract.tool, self._order
        undoes = order.undoes.result if order.undoes else None
        declined = self._world.declines(tool, order.args)
        return Request(tool, order.sent_id, order.args["order"], undoes, declined)

    def _send(self, fault):
        tool, request, late_by = self._contract.tool, self._request(), 0.0
        if request.declined or fault == "401":
            self._world.refused.add((tool, request.order))
        if fault == "401":
            return Answer("unauthorised")
        if fault in (Fault.LATE_COMMIT, "pending"):
            self._expect(late_by := self._late())
        if fault == "pending" or (fault == Fault.HALF_APPLIED and not self._contract.complete):
            self._world.may_need_a_person.add(tool)
        fault = Fault.LATE_COMMIT if fault == "pending" else fault
        fault = fault if isinstance(fault, Fault) else None
        return self._world.provider.send(self._clock.now, request, fault, late_by)

    def _read(self, answer):
        status = answer and answer.status
        if status == "done":
            return Reply("confirmed", result=answer.receipt)
        if status in ("declined", "unauthorised", "barred"):
            remembers = self._world.provider.terms[self._contract.tool].dedupes_for
            return Reply("refused", status, stored=status == "declined" and bool(remembers))
        if status == "busy":
            return Reply("not_sent", status, retry_after=0.2)
        if status in ("absent", "partial", "gone", "stands"):
            return Reply(status)
        return HUNG_UP
