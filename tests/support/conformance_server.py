"""The tools, prompts and resources that the official conformance suite asks of a server.

No tool has hints, so the gateway takes every call as a write.
"""

import asyncio
import json
import re

import mcp_types as types
from mcp.shared.exceptions import MCPError
from mcp.shared.subscriptions import PromptsListChanged, ToolsListChanged

from support.mcp_serving import InputRequired, announce, ask, build, form, log, run, sampling, text

STRING = {"type": "string"}
IMAGE = {"type": "image", "data": "iVBORw0KGgo=", "mimeType": "image/png"}
AUDIO = {"type": "audio", "data": "UklGRg==", "mimeType": "audio/wav"}
ROOTS = {"method": "roots/list", "params": {}}
NAME = form("What is your name?", name=STRING)
STATE = "given-by-the-fixture"


def embedded(uri):
    return {"type": "resource", "resource": {"uri": uri, "mimeType": "text/plain", "text": "Text."}}


def titled(*values):
    return [{"const": value, "title": value.title()} for value in values]


RESULTS = {
    "test_simple_text": text("Text."),
    "test_image_content": {"content": [IMAGE]},
    "test_audio_content": {"content": [AUDIO]},
    "test_embedded_resource": {"content": [embedded("test://embedded-resource")]},
    "test_multiple_content_types": {
        "content": [*text("Text.")["content"], IMAGE, embedded("test://mixed-content-resource")]
    },
    "test_error_handling": {**text("It failed."), "isError": True},
    "test_reconnection": text("Done."),
    "test_custom_headers": text("Done."),
    "json_schema_2020_12_tool": text("Done."),
}
# For each tool, its `requestState` and its questions.
QUESTIONS = {
    "test_sampling": (None, {"reply": sampling("Say something.")}),
    "test_elicitation": (None, {"user": form("Who are you?", username=STRING, email=STRING)}),
    "test_streaming_elicitation": (None, {"user_name": NAME}),
    "test_elicitation_sep1034_defaults": (
        None,
        {
            "form": form(
                "Check these.",
                name={**STRING, "default": "John Doe"},
                age={"type": "integer", "default": 30},
                score={"type": "number", "default": 95.5},
                status={**STRING, "enum": ["active", "inactive", "pending"], "default": "active"},
                verified={"type": "boolean", "default": True},
            )
        },
    ),
    "test_elicitation_sep1330_enums": (
        None,
        {
            "form": form(
                "Choose.",
                untitledSingle={**STRING, "enum": ["option1", "option2"]},
                titledSingle={**STRING, "oneOf": titled("value1", "value2")},
                legacyEnum={**STRING, "enum": ["opt1", "opt2"], "enumNames": ["One", "Two"]},
                untitledMulti={
                    "type": "array",
                    "items": {**STRING, "enum": ["option1", "option2"]},
                },
                titledMulti={"type": "array", "items": {"anyOf": titled("value1", "value2")}},
            )
        },
    ),
    "test_input_required_result_elicitation": (None, {"user_name": NAME}),
    "test_input_required_result_sampling": (None, {"capital_question": sampling("A capital?")}),
    "test_input_required_result_list_roots": (None, {"client_roots": ROOTS}),
    "test_input_required_result_request_state": (
        STATE,
        {"confirm": form("Go on?", ok={"type": "boolean"})},
    ),
    "test_input_required_result_tampered_state": (
        STATE,
        {"confirm": form("Go on?", ok={"type": "boolean"})},
    ),
    "test_input_required_result_multiple_inputs": (
        STATE,
        {"user_name": NAME, "greeting": sampling("Greet."), "client_roots": ROOTS},
    ),
    "test_input_required_result_capabilities": (None, {"reply": sampling("Say something.")}),
}
SCHEMAS = {
    "test_custom_headers": {"properties": {"region": {**STRING, "x-mcp-header": "Region"}}},
    "json_schema_2020_12_tool": {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        "$defs": {"address": {"$anchor": "addressDef", "type": "object"}},
        "properties": {"name": STRING, "address": {"$ref": "#/$defs/address"}},
        "allOf": [{"anyOf": [{"required": ["phone"]}, {"required": ["email"]}]}],
        "if": {"required": ["name"]},
        "then": {"required": ["phone"]},
        "else": {"required": ["email"]},
        "additionalProperties": False,
    },
}
# The suite repeats these calls on purpose, which a gateway must otherwise take for retries.
REPEATED = ("test_input_required_result_elicitation", "test_trigger_tool_change")
HINTS = {name: {"annotations": {"idempotentHint": True}} for name in REPEATED}
PROMPTS = {
    "test_simple_prompt": lambda given: text("Text.")["content"],
    "test_prompt_with_arguments": lambda given: text(json.dumps(given))["content"],
    "test_prompt_with_embedded_resource": lambda given: [embedded(given["resourceUri"])],
    "test_prompt_with_image": lambda given: [IMAGE],
    "test_input_required_result_prompt": lambda given: text("Text.")["content"],
}
RESOURCES = {
    "test://static-text": {"mimeType": "text/plain", "text": "Text."},
    "test://static-binary": {"mimeType": "image/png", "blob": IMAGE["data"]},
    "test://watched-resource": {"mimeType": "text/plain", "text": "Text."},
}


async def logging_tool(ctx):
    for step in ("started", "working", "completed"):
        await log(ctx, step)
        await asyncio.sleep(0.05)


async def progress_tool(ctx):
    for done in (0, 50, 100):
        await ctx.session.report_progress(done, 100)
        await asyncio.sleep(0.05)


async def needs_sampling(ctx):
    if ctx.session.client_capabilities.sampling is None:
        required = {"requiredCapabilities": {"sampling": {}}}
        raise MCPError(types.MISSING_REQUIRED_CLIENT_CAPABILITY, "It needs sampling.", required)


async def two_rounds(ctx):
    second = {"step2": form("Which colour?", color=STRING)}
    if ctx.params.get("requestState") != "second":
        await ask(ctx, "first", step1=NAME)
        raise InputRequired(second, "second")
    await ask(ctx, "second", **second)


ACTIONS = {
    "test_tool_with_logging": logging_tool,
    "test_logging_tool": logging_tool,
    "test_tool_with_progress": progress_tool,
    "test_missing_capability": needs_sampling,
    "test_input_required_result_multi_round": two_rounds,
    "test_trigger_tool_change": lambda ctx: announce(ctx, ToolsListChanged()),
    "test_trigger_prompt_change": lambda ctx: announce(ctx, PromptsListChanged()),
}


def schema(name):
    return {"type": "object", **SCHEMAS.get(name, {})}


def described(name, **more):
    return {"name": name, "description": "For the conformance suite.", **more}


async def call(ctx, name):
    if name in QUESTIONS:
        state, questions = QUESTIONS[name]
        return text(f"state-ok {json.dumps(await ask(ctx, state, **questions))}")
    if name in ACTIONS:
        await ACTIONS[name](ctx)
        return text("Done.")
    if name not in RESULTS:
        raise MCPError(types.INVALID_PARAMS, f"Unknown tool: {name}")
    return RESULTS[name]


def read(uri):
    if found := re.fullmatch(r"test://template/(\w+)/data", uri):
        return {"mimeType": "application/json", "text": json.dumps({"id": found[1]})}
    if uri not in RESOURCES:
        raise MCPError(types.INVALID_PARAMS, "Resource not found", {"uri": uri})
    return RESOURCES[uri]


async def answer(ctx, method, params):
    match method:
        case "tools/list":
            names = (*RESULTS, *QUESTIONS, *ACTIONS)
            tools = [described(n, inputSchema=schema(n), **HINTS.get(n, {})) for n in names]
            return {"tools": tools}
        case "tools/call":
            return await call(ctx, params["name"])
        case "prompts/list":
            return {"prompts": [described(name) for name in PROMPTS]}
        case "prompts/get":
            if "input_required" in params["name"]:
                await ask(ctx, user_context=form("Which context?", context=STRING))
            parts = PROMPTS[params["name"]](params.get("arguments"))
            return {"messages": [{"role": "user", "content": part} for part in parts]}
        case "resources/list":
            return {"resources": [described(uri[7:], uri=uri) for uri in RESOURCES]}
        case "resources/templates/list":
            return {
                "resourceTemplates": [described("data", uriTemplate="test://template/{id}/data")]
            }
        case "resources/read":
            return {"contents": [{"uri": params["uri"], **read(params["uri"])}]}
        case "completion/complete":
            return {"completion": {"values": ["paris"]}}
    return {}


if __name__ == "__main__":
    run(build(answer, schema))
