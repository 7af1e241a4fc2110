"""A row's tool definitions, and the nulls that `Dataset.to_json` pads them and their calls with.

Arrow gives each object the keys of all others in its column. A template would print those, and the model
would learn to call each tool with the arguments of the others.
"""

from typing import Any

from steadytune.errors import BadInput
from steadytune_trainer.data.readers.values import brief, decoded, without_nulls

Tool = dict[str, Any]


def read_tools(value: object, *, wrap: bool) -> list[Tool]:
    """With `wrap`, a bare function is put into OpenAI's form too."""
    written = decoded(value) or []
    if isinstance(written, list):
        tools: list[Any] = [each for tool in written for each in _in_openai_form(decoded(tool))]
        if all(isinstance(tool, dict) and is_named(tool.get("function", tool)) for tool in tools):
            return [_wrapped(tool) if wrap and "function" not in tool else tool for tool in tools]
    raise BadInput(f"tools is {brief(value)}. Write a list of {{type: function, function: {{name, ...}}}}.")


def is_named(function: object) -> bool:
    return isinstance(function, dict) and isinstance(name := function.get("name"), str) and bool(name.strip())


def _in_openai_form(tool: object) -> list[Any]:
    match tool:
        case {"input_schema": schema, **function}:  # Anthropic
            function.pop("cache_control", None)
            return [_wrapped(function | {"parameters": schema})]
        case {"toolSpec": {"inputSchema": {"json": schema}, **function}}:  # Bedrock
            return [_wrapped(function | {"parameters": decoded(schema)})]
        case {"functionDeclarations": [*functions]} | {"function_declarations": [*functions]}:  # Gemini
            return list(map(_wrapped, functions))
        case {"type": "function", **function} if "function" not in function:  # The Responses API
            return [_wrapped(function)]
    return [tool]


def _wrapped(function: object) -> Tool:
    return {"type": "function", "function": function}


def unpadded_tool(value: Any) -> Any:
    """No keyword of a schema has null as its value, except `default` and `const` where the type allows."""
    if isinstance(value, list):
        return list(map(unpadded_tool, value))
    if not isinstance(value, dict):
        return value
    meant = ("default", "const") if _allows_null(value) else ()
    return {key: unpadded_tool(each) for key, each in value.items() if each is not None or key in meant}


def unpadded_call(call: dict[str, Any], tools: list[Tool]) -> dict[str, Any]:
    """Keeps the null arguments that the tool's schema allows, and leaves out those that it does not."""
    name, arguments = call["function"]["name"], call["function"]["arguments"]
    if without_nulls(arguments) == arguments:
        return call
    functions = (tool.get("function", tool) for tool in tools)
    schemas = (each.get("parameters") or {"properties": {}} for each in functions if each["name"] == name)
    schema = decoded(next(schemas, None))
    return call | {"function": {"name": name, "arguments": _unpadded(arguments, schema, name)}}


def _unpadded(value: Any, schema: object, path: str) -> Any:
    rules = schema if isinstance(schema, dict) else {}
    if isinstance(value, list):
        return [_unpadded(each, rules.get("items"), path) for each in value]
    if not isinstance(value, dict):
        return value
    properties, kept = rules.get("properties"), {}
    declared = properties if isinstance(properties, dict) else {}
    is_closed = isinstance(properties, dict) and not rules.get("additionalProperties")
    for key, each in value.items():
        if each is not None:
            kept[key] = _unpadded(each, declared.get(key), f"{path}.{key}")
            continue
        allowed = False if is_closed and key not in declared else _allows_null(declared.get(key))
        if allowed is None:
            raise BadInput(
                f"the argument {path}.{key} of a tool call is null, and no schema in the row's tools tells "
                "whether that is meant. Dataset.to_json pads calls with such nulls. Write under spec.data "
                "`dropNulls: true` to leave out all nulls, or `dropNulls: false` to train on them."
            )
        if allowed:
            kept[key] = None
    return kept


def _allows_null(schema: object) -> bool | None:
    """None if the schema does not say."""
    if not isinstance(schema, dict):
        return None
    if schema.get("nullable"):
        return True
    if isinstance(choices := schema.get("anyOf") or schema.get("oneOf"), list):
        return any(map(_allows_null, choices))
    if isinstance(values := schema.get("enum"), list):
        return None in values
    kinds = schema.get("type")
    return "null" in (kinds if isinstance(kinds, list) else [kinds]) if kinds else None
