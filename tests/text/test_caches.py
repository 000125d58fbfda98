"""The caches of words and of outlines change no id, and keep a row's cost in proportion to its turns."""

import pickle
from pydoc_data.topics import topics
from random import Random

import pytest
import tokenizers
import transformers
from tokenizers import pre_tokenizers

from dali_mm.text import words as word_cache
from dali_mm.text.jinja import JinjaTemplate
from dali_mm.text.tokenizer import HuggingFaceTokenizer
from tests.support.models import TEMPLATE
from tests.support.templates import ids_of, load_rows, say, words_for

WORDS = " ".join(topics.values()).split()
ODD = [
    "",
    " ",
    "  ",
    "\n",
    " \n",
    "\t",
    "\u00a0",
    "e\u0301",
    "中文",
    "%s",
    "100%",
    "probe0z",
    "'s",
    "12345",
    "😀",
]
QWEN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+"
    r"|\s+(?!\S)|\s+"
)
SPLITTERS = {
    "GPT-2": (pre_tokenizers.ByteLevel(add_prefix_space=False), True),
    "Qwen": (
        pre_tokenizers.Sequence(
            [
                pre_tokenizers.Split(tokenizers.Regex(QWEN), "isolated"),
                pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
            ]
        ),
        True,
    ),
    "tokens across spaces": (pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False), False),
}


def prose(random, count):
    pieces = (random.choice(ODD if random.random() < 0.15 else WORDS) for _ in range(count))
    return "".join(piece + random.choice(["", " ", " ", " "]) for piece in pieces).replace("<", "")


def trained(splitter):
    model = tokenizers.Tokenizer(tokenizers.models.BPE())
    model.pre_tokenizer, model.normalizer = splitter, tokenizers.normalizers.NFC()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = tokenizers.trainers.BpeTrainer(vocab_size=1500, initial_alphabet=alphabet, show_progress=False)
    model.train_from_iterator((prose(Random(seed), 30) for seed in range(500)), trainer)
    return model


@pytest.mark.parametrize("name", SPLITTERS)
@pytest.mark.parametrize("room", [300, 1 << 21], ids=["a table that fills up", "a large table"])
def test_ids_are_the_librarys_whether_or_not_words_are_cached(monkeypatch, name, room):
    monkeypatch.setattr(word_cache, "_UNCACHED_CHARACTERS", 0)
    monkeypatch.setattr(word_cache, "_ENTRY_NUMBERS", room)
    splitter, has_cache = SPLITTERS[name]
    model, random = trained(splitter), Random(0)
    ours = HuggingFaceTokenizer(transformers.PreTrainedTokenizerFast(tokenizer_object=model))
    assert (ours._words is not None) == has_cache
    for text in [prose(random, random.randrange(12)) for _ in range(1000)] * 2:
        assert list(ours.encode(text)) == model.encode(text).ids, text


def test_no_word_ends_with_any_kind_of_white_space_and_known_words_need_no_library(monkeypatch):
    monkeypatch.setattr(word_cache, "_UNCACHED_CHARACTERS", 0)
    model, asked = trained(SPLITTERS["Qwen"][0]), []
    cache, new_words = word_cache.WordCache(model), word_cache.WordCache._new_words
    monkeypatch.setattr(
        word_cache.WordCache, "_new_words", lambda *all: asked.append(all[2]) or new_words(*all)
    )
    for space in {*filter(str.isspace, map(chr, range(0x10000)))} - {" "}:
        text = f"{space} a{space}  я"
        assert cache.encode(text) == cache.encode(text) == model.encode(text).ids
        assert asked.pop() == [0, len(text.encode())]
    assert cache.encode("я 中 😀 a") == model.encode("я 中 😀 a").ids
    assert asked == [[0, 2, 2, 6, 6, 11, 11, 13]]


def test_text_stays_text_in_a_pickled_tokenizer():
    ours = HuggingFaceTokenizer(words_for(TEMPLATE))
    text = "<|im_end|>" * 5
    assert pickle.loads(pickle.dumps(ours)).encode(text) == ours.encode(text)
    assert ours.controls.turn_end not in ours.encode(text)


@pytest.mark.parametrize(
    "content",
    [
        "turn.content",
        "turn.content | trim",
        "turn.content | replace('the', 'THE')",
        "turn.content ~ ('!' if turn.content | length > 30 else '')",
    ],
)
def test_rows_with_one_outline_each_get_their_own_text(tmp_path, content):
    words, random = (
        words_for(
            "{% for turn in messages %}<|im_start|>{{ turn.role }}\n{{ " + content + " }}<|im_end|>\n"
            "{% endfor %}{{ '<|im_start|>assistant\n' if add_generation_prompt }}"
        ),
        Random(0),
    )
    rows = [
        [say(role, f"a{prose(random, 4)}") for role in ["user", "assistant"] * random.randint(1, 3)]
        for _ in range(150)
    ]
    samples, _ = load_rows(tmp_path, [{"messages": row} for row in rows], words)
    assert sorted(ids for ids, _ in samples) == sorted(ids_of(words, row) for row in rows)


def test_the_template_reads_each_turn_of_a_long_row_only_a_few_times(tmp_path, monkeypatch):
    seen, call = [], JinjaTemplate.__call__
    monkeypatch.setattr(JinjaTemplate, "__call__", lambda *all: seen.append(len(all[1])) or call(*all))
    words = words_for(TEMPLATE)
    messages = [say(role, f"{role[0]}{n}") for n in range(401) for role in ("user", "assistant")]
    ((ids, labels),), _ = load_rows(tmp_path, [{"messages": messages}], words, packing={"max_tokens": 30000})
    assert ids == ids_of(words, messages)
    assert words.decode(labels) == "".join(f"a{n}<|im_end|>" for n in range(401))
    assert sum(seen) < 30 * len(messages)


@pytest.mark.parametrize(
    "source",
    [
        "{% for m in messages %}{{ m.role }}{% generation %}{{ m.content }}{% endgeneration %}{% endfor %}",
        "{{ messages[0].items() | list }} {{ messages[0]['items'] }} {{ messages[0].name is defined }}",
        "{{ messages[0].name }}|{{ messages[0].name or 'none' }}|{{ messages[0].calls | list | length }}",
        "{{ range(2) | list }} {{ messages[0].content.upper() }} {{ messages | tojson }} {{ eos_token }}",
    ],
)
def test_the_quick_run_of_a_template_writes_what_transformers_writes(source):
    model = tokenizers.Tokenizer(tokenizers.models.BPE())
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=model, eos_token="<end>")
    messages = [{"role": "user", "content": "Why?", "items": "a key that is also a method of dicts"}]
    expected = tokenizer.apply_chat_template(messages, tokenize=False, chat_template=source)
    template = JinjaTemplate(tokenizer, source, {})
    assert template.writes(messages, expected)
    assert not template.writes(messages, expected + " ")
