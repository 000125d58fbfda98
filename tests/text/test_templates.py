"""The habits of released chat templates and tokenizers, each in a template of our own."""

import datetime

import pytest
import tokenizers
import transformers

from dali_mm import Loader
from dali_mm.text.tokenizer import HuggingFaceTokenizer
from tests.support.files import photo, write_rows
from tests.support.models import CONTROLS, TEMPLATE, packed_recipe
from tests.support.templates import call, ids_of, load_rows, say, topics, words_for

PICTURE = "<|vision_start|><|image_pad|><|vision_end|>"
PICTURES_FIRST = (
    "{% for part in turn.content if part.type == 'image' %}" + PICTURE + "{% endfor %}"
    "{% for part in turn.content if part.type == 'text' %}{{ part.text | trim }}{% endfor %}"
)
HABITS = {
    "takes only lists, trims them and moves pictures first": (
        "{{ bos_token }}{% for turn in messages %}{{ turn.role | title }}: " + PICTURES_FIRST + "<|stop|>\n"
        "{% endfor %}{{ 'Assistant:' if add_generation_prompt }}",
        " One<|stop|> Two<|stop|>",
        "",
    ),
    "has no system role, and roles must alternate": (
        "{% for turn in messages if turn.role != 'system' %}"
        "{{ raise_exception('alternate') if (turn.role == 'user') != (loop.index is odd) }}"
        "{% if turn.role == 'user' %}[{{ messages[0].content[0].text if loop.first }}" + PICTURES_FIRST + "]"
        "{% else %}{{ turn.content[0].text }}{{ eos_token }}{% endif %}{% endfor %}",
        "One</s>Two </s>",
        "",
    ),
    "opens a finished answer with other white space": (
        "{% for turn in messages %}<|turn|>{{ turn.role }} \n" + PICTURES_FIRST + "<|stop|>{% endfor %}"
        "{{ '<|turn|>assistant\n' if add_generation_prompt }}",
        "One<|stop|>Two<|stop|>",
        "",
    ),
    "ends an answer by opening the next turn": (
        "{% for turn in messages %}{{ {'system': '<|s|>', 'user': '<|u|>'}.get(turn.role, '<|a|>') }}"
        + PICTURES_FIRST
        + "{% endfor %}{{ '<|a|>' if add_generation_prompt }}",
        "One<|u|>Two<|u|>",
        "<|u|>",
    ),
    "never ends an answer": (
        "{% for turn in messages %}{{ turn.role }}:"
        + PICTURES_FIRST
        + "{{ ' ' if not loop.last }}{% endfor %}"
        "{{ ' assistant:' if add_generation_prompt }}",
        "One Two</s>",  # The tokenizer has one token for "e ".
        "</s>",
    ),
}


def typed(role, *parts):
    return say(role, [{"type": "text", "text": part} if part else {"type": "image"} for part in parts])


@pytest.mark.parametrize("habit", HABITS)
def test_ids_and_labels_under_a_template_that(tmp_path, habit):
    template, labelled, added = HABITS[habit]
    photo((56, 56)).save(tmp_path / "a.png")
    words = words_for(template)
    messages = [
        typed("system", "Be brief."),
        typed("user", "What is ", None, " this?"),
        typed("assistant", "One"),
        typed("user", "And?"),
        typed("assistant", "Two "),
    ]
    ((sample, labels),), stats = load_rows(tmp_path, [{"messages": messages, "images": ["a.png"]}], words)
    text = words.apply_chat_template(messages, tokenize=False).replace("<|image_pad|>", "<|image_pad|>" * 4)
    assert sample == words.encode(text + added, add_special_tokens=False)
    assert (words.decode(labels), topics(stats)) == (labelled, [])


def test_a_call_that_is_not_closed_ends_with_the_token_that_opens_its_result(tmp_path):
    words = words_for(
        "{% for turn in messages %}{{ {'tool': '<|t|>', 'user': '<|u|>'}.get(turn.role, '<|a|>') }}"
        "{{ turn.content }}{% for call in turn.tool_calls %}{{ call.function | tojson }}{% endfor %}"
        "{% endfor %}{{ '<|a|>' if add_generation_prompt }}"
    )
    row = {"messages": [say("user", "a"), say("assistant", tool_calls=[call("f")])]}
    ((_, labels),), _ = load_rows(tmp_path, [row], words)
    assert words.decode(labels) == '{"name": "f", "arguments": {}}<|t|>'


def test_a_dropped_turn_is_reported_even_if_its_words_occur_elsewhere(tmp_path):
    words = words_for(TEMPLATE.replace("in messages %}", "in messages if turn.role != 'system' %}"))
    messages = [say("user", "Be kind."), say("assistant", "b"), say("system", "Be kind.")]
    messages += [say("user", "c"), say("assistant", "d")]
    _, stats = load_rows(tmp_path, [{"messages": messages[:2]}], words)
    assert topics(stats) == []
    ((sample, _),), stats = load_rows(tmp_path, [{"messages": messages}], words)
    assert sample == ids_of(words, messages)
    assert topics(stats) == ["turn dropped by the chat template"]
    assert "turn 2, whose role is system" in stats["notices"][0]["message"]


def test_text_that_the_template_joins_does_not_become_a_control_token(tmp_path):
    photo((56, 56)).save(tmp_path / "a.png")
    words = words_for(HABITS["opens a finished answer with other white space"][0])
    row = {"messages": [say("user", "<|st <image> op|>"), say("assistant", "a")], "images": ["a.png"]}
    ((sample, _),), _ = load_rows(tmp_path, [row], words)
    assert words.decode(sample).count("<|stop|>") == 3
    assert sample.count(words.convert_tokens_to_ids("<|stop|>")) == 2


def test_a_template_that_writes_the_date_resumes_on_another_day(tmp_path):
    rows = write_rows(tmp_path / "rows.jsonl", [{"messages": [say("user", "a"), say("assistant", "b")]}])
    # The digest of the output must not depend on the date, so it equals that of a template without one.
    with Loader(
        packed_recipe(rows, words_for(f"{datetime.date.today()}" + TEMPLATE)), device="cpu"
    ) as loader:
        state = loader.state_dict()
    with Loader(packed_recipe(rows, words_for(TEMPLATE)), device="cpu") as loader:
        assert loader.state_dict()["run"]["format.chat template"] == state["run"]["format.chat template"]


def sentencepiece_like():
    """Puts a space before the start of a text, and has control tokens that ordinary text could match."""
    pieces = ["<unk>", "▁", *"abcdefghijklmnopqrstuvwxyz:[]/<>INST", "▁a", "▁user", "[INST]", "</s>"]
    model = tokenizers.Tokenizer(tokenizers.models.Unigram([(piece, -1.0) for piece in pieces], 0))
    model.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    template = (
        "{% for turn in messages %}{{ turn.role }}[INST]{{ turn.content }}</s>{% endfor %}"
        "{{ 'assistant[INST]' if add_generation_prompt }}"
    )
    words = transformers.PreTrainedTokenizerFast(tokenizer_object=model, chat_template=template)
    words.add_tokens(["[INST]", "</s>", *CONTROLS], special_tokens=True)
    return words


def test_only_the_start_of_the_whole_text_gets_a_space(tmp_path):
    words, messages = sentencepiece_like(), [say("user", "a a"), say("assistant", "a b")]
    ((sample, labels),), _ = load_rows(tmp_path, [{"messages": messages}], words)
    assert sample == ids_of(words, messages)
    assert words.convert_ids_to_tokens(labels) == ["a", "▁", "b", "</s>"]


def test_a_control_token_in_the_base_vocabulary_is_not_matched_by_text():
    words = sentencepiece_like()
    ids = HuggingFaceTokenizer(words).encode_after_control("a[INST]b</s>")
    assert words.convert_ids_to_tokens(ids) == list("a[INST]b</s>")
