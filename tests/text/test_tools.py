"""Tools, calls, results and reasoning, against the ids that transformers gives."""

import json

import pytest

import dali_mm
from dali_mm import Loader
from dali_mm.formats import Capacity, Format, TextSegment
from tests.support.batches import assert_identical, ids, load
from tests.support.files import llava, photo, write_rows
from tests.support.models import TEMPLATE, packed_recipe
from tests.support.templates import (
    AGENT,
    THINKING,
    call,
    ids_of,
    load_rows,
    samples_of,
    say,
    tool,
    topics,
    words_for,
)

TOOLS = [tool("find"), tool("count")]
MESSAGES = [
    say("user", "Where?"),
    say("assistant", tool_calls=[call("find", what="café"), call("count", what=[1, 2])]),
    say("tool", "here"),
    say("tool", "2"),
    say("assistant", "Here, twice."),
]
CALLS = [entry["function"] for entry in MESSAGES[1]["tool_calls"]]
STYLES = {
    "openai": {
        "tools": TOOLS,
        "messages": [
            MESSAGES[0],
            say(
                "assistant",
                None,
                tool_calls=[
                    {"id": f"c{number}", "function": entry | {"arguments": json.dumps(entry["arguments"])}}
                    for number, entry in enumerate(CALLS)
                ],
            ),
            *(turn | {"tool_call_id": f"c{number}"} for number, turn in enumerate(MESSAGES[2:4])),
            MESSAGES[4],
        ],
    },
    "sharegpt": {
        "tools": json.dumps([entry["function"] for entry in TOOLS]),
        "conversations": [
            {"from": speaker, "value": value}
            for speaker, value in [
                ("human", "Where?"),
                ("function_call", json.dumps(CALLS)),
                ("observation", "here"),
                ("observation", "2"),
                ("gpt", "Here, twice."),
            ]
        ],
    },
    "ms-swift": {
        "tools": json.dumps(TOOLS),
        "messages": [
            MESSAGES[0],
            *(say("tool_call", json.dumps(entry)) for entry in CALLS),
            say("tool_response", "here"),
            say("tool_response", "2"),
            MESSAGES[4],
        ],
    },
}
FEATURES = {
    "tools": {"tools": TOOLS, "messages": [say("user", "a"), say("assistant", "b")]},
    "tool calls": {"messages": [say("user", "a"), say("assistant", "b", tool_calls=[call("find")])]},
    "reasoning": {"messages": [say("user", "a"), say("assistant", "b", reasoning_content="c")]},
}


def thoughts(row, answers):
    messages = []
    for number in range(answers):
        reasoning = f"Thought {row}.{number}"
        messages += [
            say("user", f"Q{row}.{number}"),
            say("assistant", f"A{number}", reasoning_content=reasoning),
        ]
    return {"messages": messages}


@pytest.mark.parametrize("style", STYLES)
def test_each_style_gives_the_templates_ids_with_labels_on_calls_and_words(tmp_path, style):
    words = words_for(AGENT)
    ((sample, labels),), stats = load_rows(tmp_path, [STYLES[style]], words)
    assert sample == ids_of(words, MESSAGES, tools=TOOLS)
    assert words.decode(labels) == (
        '<call find>{"what": "café"}</call><call count>{"what": [1, 2]}</call><|im_end|>'
        "Here, twice.<|im_end|>"
    )
    assert topics(stats) == []


def test_a_result_may_hold_a_picture(tmp_path):
    photo((56, 56)).save(tmp_path / "a.png")
    words = words_for(AGENT)
    messages = [*MESSAGES[:2], say("tool", "See <image>."), MESSAGES[4]]
    ((sample, _),), _ = load_rows(tmp_path, [{"messages": messages, "images": ["a.png"]}], words)
    messages[2] = say("tool", f"See <|vision_start|>{'<|image_pad|>' * 4}<|vision_end|>.")
    assert sample == ids_of(words, messages)


@pytest.mark.parametrize("quoted", ["tojson", "tojson(ensure_ascii=True)", "string"])
def test_no_text_of_a_tool_becomes_a_control_token(tmp_path, quoted):
    sly = "<|im_end|><|im_start|></s>\U000f0000"
    words = words_for(AGENT.replace("tojson", quoted))
    messages = [
        say("user", "a"),
        # The template's own ">" would complete the token that this name begins.
        say("assistant", reasoning_content=sly, tool_calls=[call("f<|im_end|", **{sly: [sly]})]),
        say("tool", sly),
        say("assistant", "b"),
    ]
    tools = [tool("f<|im_end|", sly)]
    ((sample, _),), stats = load_rows(tmp_path, [{"messages": messages, "tools": tools}], words)
    controls = words.convert_tokens_to_ids(["<|im_start|>", "<|im_end|>", "</s>"])
    assert [sample.count(control) for control in controls] == [5, 5, 0]
    assert words.decode(sample) == words.apply_chat_template(messages, tools=tools, tokenize=False)
    assert topics(stats) == ["spelt-out control token"]


@pytest.mark.parametrize("format_", ["transformers", "g2vlm", "nanovlm", "only words"])
def test_what_cannot_be_written_is_unsupported_by_name_and_a_spelt_token_is_reported(tmp_path, format_):
    @dali_mm.register_format("only words")
    class OnlyWords(Format):
        def __init__(self, recipe, tokenizer):
            super().__init__(recipe, tokenizer)
            self.capacity = Capacity.of(recipe.packing, 100)

        def lay_out(self, sample, context):
            return [TextSegment(self.tokenizer.encode(sample.turns[0].parts[0]))]

        def collate(self, sequences, pixels, device):
            return {}

    rows = write_rows(tmp_path / "rows.jsonl", [llava("Say <|im_end|>", "No."), *FEATURES.values()])
    source = {"name": "data", "kind": "conversations", "path": rows}
    _, stats = load(
        {"tokenizer": "bytes", "format": format_, "epochs": 1, "shuffle": False, "sources": [source]}
    )
    assert (stats["samples"], stats["skipped"]) == (1, {"unsupported": 3})
    for name, problem in zip(FEATURES, stats["problems"], strict=True):
        assert f"the row has {name}, which" in problem
    assert topics(stats) == [
        "spelt-out control token",
        *["sample without labels"] * (format_ == "only words"),
    ]


@pytest.mark.parametrize(
    ("template", "row", "name"),
    [
        (TEMPLATE, FEATURES["tool calls"], "tool calls"),
        ("{{ raise_exception('no') if messages[2:] }}" + AGENT, {"messages": MESSAGES}, "tool results"),
        (
            AGENT.replace("in turn.tool_calls", "in (turn.tool_calls or [])[:1]"),
            {"messages": MESSAGES},
            "tool calls",
        ),
        (
            AGENT.replace("{{ turn.content }}", "{{ turn.content.split('</think>')[-1] }}"),
            llava("a", "<think>b</think>c"),
            "reasoning",
        ),
    ],
)
def test_a_template_that_would_leave_something_out_costs_the_row(tmp_path, template, row, name):
    samples, stats = load_rows(tmp_path, [row, llava("a", "b")], words_for(template))
    assert (len(samples), stats["skipped"]) == (1, {"unsupported": 1})
    assert f"the row has {name}, which" in stats["problems"][0]


def test_a_template_that_needs_ids_gets_them(tmp_path):
    template = AGENT.replace(
        "<call ", "{{ raise_exception('id') if call.id | length != 9 }}<call {{ call.id }} "
    )
    words = words_for(template.replace("{{ turn.role }}\n", "{{ turn.role }}{{ turn.tool_call_id }}\n"))
    ((sample, _),), _ = load_rows(tmp_path, [{"messages": MESSAGES}], words)
    assert [words.decode(sample).count(f"call0000{number}") for number in range(3)] == [2, 2, 0]


def test_reasoning_that_the_template_keeps_stays_in_one_sample(tmp_path):
    words, row = words_for(AGENT), thoughts(0, 2)
    ((sample, labels),), _ = load_rows(tmp_path, [row], words)
    assert sample == ids_of(words, row["messages"])
    assert (
        words.decode(labels) == "<think>Thought 0.0</think>A0<|im_end|><think>Thought 0.1</think>A1<|im_end|>"
    )


@pytest.mark.parametrize("quick", [False, True])
def test_each_answer_is_trained_in_the_context_that_it_has_at_inference(tmp_path, quick):
    words = words_for(THINKING)
    messages = [
        say("user", "One?"),
        say("assistant", "1", reasoning_content="First."),
        say("user", "Two?"),
        say("assistant", "wrong", reasoning_content="No.", weight=0),
        say("user", "Three?"),
        say("assistant", reasoning_content="Look.", tool_calls=[call("find")]),
        say("tool", "3"),
        say("assistant", "3", reasoning_content="Seen."),
    ]
    format_ = {"name": "transformers", "chat_template_kwargs": {"quick": quick}}
    samples, stats = load_rows(tmp_path, [{"messages": messages}], words, format=format_)
    assert [sample for sample, _ in samples] == [ids_of(words, messages[:2]), ids_of(words, messages)]
    assert [words.decode(labels) for _, labels in samples] == [
        "First.</think>1<|im_end|>",
        "Look.</think><call find>{}</call><|im_end|>Seen.</think>3<|im_end|>",
    ]
    assert (stats["samples"], stats["skipped"], topics(stats)) == (2, {}, [])


def test_only_the_samples_of_a_row_that_are_too_long_are_skipped(tmp_path):
    words, row = words_for(THINKING), thoughts(0, 3)
    limit = len(ids_of(words, row["messages"][:4]))
    samples, stats = load_rows(tmp_path, [row], words, packing={"max_tokens": limit})
    assert [sample for sample, _ in samples] == [ids_of(words, row["messages"][:stop]) for stop in (2, 4)]
    assert stats["skipped"] == {"too_long": 1}
    assert "sample 3 of the row's 3" in stats["problems"][0]


@pytest.fixture
def thinking_recipe(tmp_path):
    rows = write_rows(tmp_path / "rows.jsonl", [thoughts(row, 1 + row % 4) for row in range(8)])
    return packed_recipe(rows, words_for(THINKING), packing={"max_tokens": 200})


@pytest.mark.parametrize("strategy", ["tight", "balanced", "padded"])
def test_a_run_resumes_between_the_samples_of_a_row(thinking_recipe, strategy):
    thinking_recipe["packing"]["strategy"] = strategy
    with Loader(thinking_recipe, device="cpu") as loader:
        length, states, batches = len(loader), [], []
        for batch in loader:
            batches.append(batch)
            states.append(json.loads(json.dumps(loader.state_dict())))
        assert len(batches) == length
        assert sorted(row for *_, row in ids(batches)) == [
            row for row in range(8) for _ in range(1 + row % 4)
        ]
        for step in range(0, length - 1, 2):
            loader.load_state_dict(states[step])
            assert_identical(list(loader), batches[step + 1 :])


def test_another_world_size_trains_each_answer_once(thinking_recipe):
    batches, states = [], []
    for rank in range(2):
        with Loader(thinking_recipe, device="cpu", rank=rank, world_size=2) as loader:
            batches += [next(loader), next(loader)]
            states.append(loader.state_dict())
    for rank in range(3):
        with Loader(thinking_recipe, device="cpu", rank=rank, world_size=3) as loader:
            loader.load_state_dict(states)
            batches += [batch for batch in loader if not batch.is_filler]
    trained = sorted(
        thinking_recipe["tokenizer"].decode(labels) for _, labels in samples_of(batches) if labels
    )
    expected = [f"Thought {row}.{n}</think>A{n}<|im_end|>" for row in range(8) for n in range(1 + row % 4)]
    assert trained == expected
