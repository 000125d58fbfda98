"""Tiny random Qwen-VL models, saved with their processors as a checkpoint is."""

import pytest
import tokenizers
import torch
import transformers
from packaging.version import Version

from tests.support.files import llava, photo, write_rows
from tests.support.videos import write_video

# The tests compare batches with this version's models and processors. Older ones place videos otherwise.
HAS_NEW_TRANSFORMERS = Version(transformers.__version__) >= Version("5.27")
needs_new_transformers = pytest.mark.skipif(not HAS_NEW_TRANSFORMERS, reason="needs transformers 5.27")

if Version(transformers.__version__).major < 5:  # Its processors refuse our tokenizers by their class.
    transformers.ProcessorMixin.check_argument_for_proper_class = lambda *_: None

FAMILIES = ("qwen2_vl", "qwen2_5_vl", "qwen3_vl")
CONTROLS = [
    "<|im_start|>",
    "<|im_end|>",
    "<|vision_start|>",
    "<|vision_end|>",
    "<|image_pad|>",
    "<|video_pad|>",
]
TEMPLATE = (
    "{% if messages[0].role != 'system' %}<|im_start|>system\nBe brief.<|im_end|>\n{% endif %}"
    "{% for turn in messages %}<|im_start|>{{ turn.role }}\n"
    "{% if turn.content is string %}{{ turn.content }}{% else %}{% for part in turn.content %}"
    "{% if part.type == 'text' %}{{ part.text }}{% else %}"
    "<|vision_start|><|{{ part.type }}_pad|><|vision_end|>"
    "{% endif %}{% endfor %}{% endif %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
_PROCESSORS = {"qwen2_vl": "Qwen2VL", "qwen2_5_vl": "Qwen2_5_VL", "qwen3_vl": "Qwen3VL"}
_VISION = {
    "qwen2_vl": {"embed_dim": 32, "hidden_size": 32},
    "qwen2_5_vl": {"hidden_size": 32, "intermediate_size": 32, "out_hidden_size": 32, "tokens_per_second": 3}
    | {"fullatt_block_indexes": [1]},
    "qwen3_vl": {
        "hidden_size": 32,
        "intermediate_size": 32,
        "out_hidden_size": 32,
        "deepstack_visual_indexes": [0],
    },
}


def tokenizer(template=TEMPLATE):
    """Its merges cross the places where a template's text meets a turn's."""
    model = tokenizers.Tokenizer(tokenizers.models.BPE())
    model.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    model.decoder = tokenizers.decoders.ByteLevel()
    alphabet = tokenizers.pre_tokenizers.ByteLevel.alphabet()
    trainer = tokenizers.trainers.BpeTrainer(
        special_tokens=CONTROLS, initial_alphabet=alphabet, show_progress=False
    )
    model.train_from_iterator(
        ["user\nWhat", ":<0", "user\n<", "assistant\n", "\n\n", " seconds>", "the "], trainer
    )
    no_more = dict.fromkeys(["unk_token", "eos_token", "pad_token"])  # Qwen's class would add these.
    return transformers.PreTrainedTokenizerFast(tokenizer_object=model, chat_template=template, **no_more)


def require_model_type(model_type):
    if Version(transformers.__version__) < Version("4.57") or model_type not in transformers.CONFIG_MAPPING:
        pytest.skip(f"needs a newer transformers for {model_type}")


def rope_settings(**settings):
    """The keys of a language model's config, which transformers 5 has renamed."""
    if Version(transformers.__version__).major < 5:
        return {"rope_theta": settings.pop("rope_theta"), "rope_scaling": settings}
    return {"rope_parameters": settings}


def write_checkpoint(folder, family, **video):
    require_model_type(family)
    words = tokenizer()
    start, end, image, clip = words.convert_tokens_to_ids(CONTROLS[2:])
    text = {"vocab_size": len(words), "hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2}
    text |= {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 16, "initializer_range": 0.2}
    text |= {"bos_token_id": None, "eos_token_id": None}
    text |= rope_settings(rope_type="default", rope_theta=100.0, mrope_section=[2, 3, 3])
    transformers.AutoConfig.for_model(
        family,
        text_config=text,
        vision_config={"depth": 2, "num_heads": 2} | _VISION[family],
        vision_start_token_id=start,
        vision_end_token_id=end,
        image_token_id=image,
        video_token_id=clip,
    ).save_pretrained(folder)
    image = {"size": {"shortest_edge": 4096, "longest_edge": 20000}}
    if family == "qwen3_vl":
        image |= {"patch_size": 16, "image_mean": [0.5] * 3, "image_std": [0.5] * 3}
        clips = transformers.Qwen3VLVideoProcessor(
            size={"shortest_edge": 4096, "longest_edge": 50000}, **video
        )
    else:
        clips = transformers.Qwen2VLVideoProcessor(
            size={"shortest_edge": 3136, "longest_edge": 10000}, **video
        )
    processor = getattr(transformers, f"{_PROCESSORS[family]}Processor")
    processor(
        getattr(transformers, "Qwen2VLImageProcessorPil", transformers.Qwen2VLImageProcessor)(**image),
        words,
        clips,
        chat_template=TEMPLATE,
    ).save_pretrained(folder)
    return folder


def tiny_model(folder, attention="sdpa"):
    torch.manual_seed(0)
    config = transformers.AutoConfig.from_pretrained(folder)
    return transformers.AutoModelForImageTextToText.from_config(config, attn_implementation=attention).eval()


def write_conversations(folder):
    """An image; a video; text alone; two images and a video; and a system turn."""
    photo((200, 150)).save(folder / "a.png")
    photo((50, 90), 1).save(folder / "b.png")
    write_video(folder / "a.mp4", 35)
    write_video(folder / "b.mp4", 53, size=(160, 120), rate=12)
    rows = [
        llava("<image>What is the thing?", "A blur.", "Sure?", "\nYes, the best.", image="a.png"),
        llava("Look:<video> What moves?", "Bars.", video="a.mp4"),
        llava("What is 2 + 2?", "4"),
        llava("<video><image> and <image>?", "No.", image=["b.png", "a.png"], video="b.mp4"),
        llava("Hello", "Hi", system="Be kind."),
    ]
    return write_rows(folder / "rows.json", rows)


def packed_recipe(rows, checkpoint, **settings):
    sources = [{"name": "data", "kind": "conversations", "path": rows}]
    return {"format": "transformers", "tokenizer": checkpoint, "epochs": 1, "sources": sources} | settings


def write_uneven_rows(folder):
    """Eleven rows of about one length, whose answers have 1 to 100 characters. Some have a picture."""
    photo((70, 60)).save(folder / "uneven.png")
    rows, text = [], "Some words, in no order at all. " * 5
    for row, length in enumerate([1, 100, 2, 60, 5, 90, 1, 30, 3, 80, 1]):
        question, answer = text[row : row + 105 - length], text[row : row + length]
        media = {"image": "uneven.png"} if row % 3 else {}
        rows.append(llava("<image>" + question if media else question, answer, **media))
    return write_rows(folder / "uneven.json", rows)


def label_count(batch):
    return 0 if batch.is_filler else int((batch["labels"][:, 1:] != -100).sum())


def mean_over_labels(model, batches, per_label=None):
    """The mean loss over all labels of the real batches, from the logits and in plain torch."""
    values = []
    for batch in batches:
        if batch.is_filler:
            continue
        logits = model(**{key: value for key, value in batch.items() if key != "labels"}).logits[:, :-1]
        labels = batch["labels"][:, 1:]
        logits, labels = logits[labels != -100], labels[labels != -100]
        values.append((per_label or cross_entropy)(logits, labels))
    return torch.cat(values).mean()


def cross_entropy(logits, labels, **options):
    return torch.nn.functional.cross_entropy(logits, labels, reduction="none", **options)


def uneven_recipe(folder, checkpoint, **settings):
    """Each batch holds about one of the uneven rows."""
    return packed_recipe(write_uneven_rows(folder), checkpoint, packing={"max_tokens": 190}) | settings
