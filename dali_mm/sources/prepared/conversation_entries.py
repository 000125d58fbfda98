"""The entries of a record that only some conversations have: tools, reasoning, passed fields and notices.

An entry is left out where the sample has the default, so a plain sample is stored as it always was.
"""

from typing import Any

from dali_mm.core.notice import Notice
from dali_mm.core.sample import Part, Sample, ToolCall, Turn
from dali_mm.core.scene import NamedScene, Scene, Views
from dali_mm.sources.conversations.placeholders import TurnWithList, listed_count


def sample_entries(sample: Sample) -> dict[str, Any]:
    """Returns what a sample holds beside its turns, in JSON's types."""
    entries = {
        "fields": sample.fields,
        "notices": sample.notices,
        "tools": sample.tools,
        "is_prompt_only": sample.is_prompt_only,
        "coordinates": sample.coordinates,
        "location": sample.location,
        "scene": sample.named_scene and sample.named_scene.name,
    }
    return {key: value for key, value in entries.items() if value}


def sample_arguments(entry: dict[str, Any]) -> dict[str, Any]:
    """Returns the arguments of ``Sample`` that ``sample_entries`` has stored in ``entry``."""
    return {
        "fields": entry.get("fields"),
        "notices": tuple(Notice(str(topic), str(message)) for topic, message in entry.get("notices", ())),
        "tools": tuple(map(dict, entry.get("tools", ()))),
        "is_prompt_only": bool(entry.get("is_prompt_only")),
        "coordinates": entry.get("coordinates"),
        "location": str(entry.get("location", "")),
        "named_scene": NamedScene(str(entry["scene"])) if "scene" in entry else None,
    }


def turn_entries(turn: Turn) -> list[Any]:
    """Returns the values that follow a turn's role and parts."""
    calls = [[call.name, call.arguments, call.id] for call in turn.tool_calls]
    of_agents = [turn.reasoning, calls, turn.tool_name, turn.tool_call_id]
    return [turn.loss, listed_count(turn), *(of_agents if any(of_agents) else ())]


def stored_turn(role: Any, parts: tuple[Part, ...], values: list[Any]) -> Turn:
    """Returns the turn whose other values ``turn_entries`` has stored."""
    if len(parts) > 1 and isinstance(parts[1], Scene | Views):
        parts = parts[1:]  # Before version 3, G2VLM's prompt was stored in front of a scene.
    loss, listed, *of_agents = values
    reasoning, calls, tool_name, tool_call_id = of_agents or ("", (), None, None)
    tool_calls = tuple(ToolCall(str(name), dict(arguments), call_id) for name, arguments, call_id in calls)
    return TurnWithList.of(
        Turn(role, parts, loss, str(reasoning), tool_calls, tool_name, tool_call_id), listed
    )
