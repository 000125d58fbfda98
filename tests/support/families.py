"""A tiny random model of each family beyond Qwen-VL, saved with its processor as a checkpoint is.

The settings are those of released checkpoints, with smaller tiles. The chat templates have the habits of the
released ones: some take only lists, some move pictures to the front, and some leave the start token to the
tokenizer.
"""

import json
import re

import numpy as np
import pytest
import tokenizers
import torch
import transformers
from PIL import Image

from tests.support.files import llava, photo, write_rows
from tests.support.models import CONTROLS, TEMPLATE, require_model_type, rope_settings, write_checkpoint
from tests.support.models import FAMILIES as QWEN_FAMILIES
from tests.support.videos import by_opencv, write_video

TILE = 112
VIDEO_FRAMES = 8
_HALVES = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}
_SQUARE = {"height": TILE, "width": TILE}
_LAYERS = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
_VISION = _LAYERS | {"image_size": TILE, "patch_size": 28}
_TEXT = _LAYERS | {"num_key_value_heads": 1, "head_dim": 16, "initializer_range": 0.2}
_TEXT |= {"bos_token_id": None, "eos_token_id": None, "pad_token_id": None}
_ROPE = {
    "rope_type": "default",
    "rope_theta": 100.0,
    "mrope_section": [2, 3, 3],
    "partial_rotary_factor": 1.0,
}


def _tokenizer(controls, *, adds_start=False, marks_words=False, **named):
    """Its merges cross the places where text meets a picture. ``marks_words`` makes it a SentencePiece."""
    model = tokenizers.Tokenizer(tokenizers.models.BPE())
    if marks_words:
        model.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
        model.decoder = tokenizers.decoders.Metaspace(prepend_scheme="first")
        alphabet = [*map(chr, range(33, 127)), "\n"]
    else:
        model.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        model.decoder = tokenizers.decoders.ByteLevel()
        alphabet = tokenizers.pre_tokenizers.ByteLevel.alphabet()
    trainer = tokenizers.trainers.BpeTrainer(
        special_tokens=["<pad>", "<s>", "</s>", *controls], initial_alphabet=alphabet, show_progress=False
    )
    model.train_from_iterator(["\n\n\n", "\n\nWhat", ":Frame", ": You", " and\n", "the "], trainer)
    if adds_start:
        model.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=model,
        pad_token="<pad>",
        bos_token="<s>",
        eos_token="</s>",
        extra_special_tokens=named,
        chat_template="{% for turn in messages %}{{ turn.content }}{% endfor %}",  # Of the language model.
    )


def _template(start, head, tail, markers, *, media_first=False):
    """Takes only lists of parts, and has no branch for a medium that ``markers`` lacks."""
    branches = [
        f"{{% if part.type == '{kind}' %}}{{{{ {text!r} }}}}{{% endif %}}" for kind, text in markers.items()
    ]
    branches.append("{% if part.type == 'text' %}{{ part.text }}{% endif %}")
    loops = branches if media_first else ["".join(branches)]
    content = "".join(f"{{% for part in turn.content %}}{loop}{{% endfor %}}" for loop in loops)
    return (
        f"{start}{{% for turn in messages %}}{{{{ {head!r} % turn.role }}}}{content}{{{{ {tail!r} }}}}"
        f"{{% endfor %}}{{% if add_generation_prompt %}}{{{{ {head!r} % 'assistant' }}}}{{% endif %}}"
    )


def _idefics3(name="Idefics3", **more):
    places = [
        f"<row_{row}_col_{column}>" for row in range(1, 4) for column in range(1, 3)
    ]  # Others are text.
    words = _tokenizer(
        ["<image>", "<fake_token_around_image>", "<end_of_utterance>", "<global-img>", *places]
    )
    sizes = {"size": {"longest_edge": 3 * TILE}, "max_image_size": {"longest_edge": TILE}}
    processor = getattr(transformers, f"{name}Processor")(
        image_processor=getattr(transformers, f"{name}ImageProcessor")(**sizes),
        tokenizer=words,
        image_seq_len=4,
        chat_template=_template("<s>", "%s: ", "<end_of_utterance>\n", {"image": "<image>"}),
        **more,
    )
    return processor, {"text_config": {"model_type": "llama"}, "vision_config": _VISION, "pad_token_id": 0}


def _smolvlm():
    pytest.importorskip("num2words")
    sampling = {"fps": 1, "max_frames": 6, "video_size": {"longest_edge": TILE}}
    videos = transformers.SmolVLMVideoProcessor(
        max_image_size={"longest_edge": TILE}, video_sampling=sampling
    )
    return _idefics3("SmolVLM", video_processor=videos)


def _llava(name="Llava", images=None, **config):
    sizes = {"size": {"shortest_edge": TILE}, "crop_size": _SQUARE}
    processor = getattr(transformers, f"{name}Processor")(
        image_processor=(images or transformers.CLIPImageProcessor)(**sizes, **config),
        tokenizer=_tokenizer(["<image>"], adds_start=True, marks_words=True),
        patch_size=28,
        num_additional_image_tokens=1,
        vision_feature_select_strategy="default",
        chat_template=_template("", "%s: ", "</s>", {"image": "<image>\n"}, media_first=True),
    )
    vision = _VISION | {"model_type": "clip_vision_model"}
    return processor, {"text_config": {"model_type": "llama"}, "vision_config": vision}


def _padding_llava():
    return _llava(images=transformers.LlavaImageProcessor, do_pad=True)


def _llava_next():
    grids = {"image_grid_pinpoints": (TILE * np.array([[1, 2], [2, 1], [2, 2], [3, 1], [1, 3]])).tolist()}
    processor, config = _llava("LlavaNext", transformers.LlavaNextImageProcessor, **grids)
    return processor, config | grids | {"text_config": {"model_type": "mistral"}}


def _llava_onevision():
    grids = {
        "image_grid_pinpoints": [[TILE * down, TILE * across] for down in (1, 2, 3) for across in (1, 2, 3)]
    }
    markers = {"image": "<image>\n", "video": "<video>\n"}
    processor = transformers.LlavaOnevisionProcessor(
        transformers.LlavaOnevisionImageProcessor(size=_SQUARE, **grids, **_HALVES),
        _tokenizer(["<image>", "<video>", "<|im_start|>", "<|im_end|>"]),
        transformers.LlavaOnevisionVideoProcessor(size=_SQUARE, **_HALVES),
        num_image_tokens=16,
        vision_feature_select_strategy="full",
        vision_aspect_ratio="anyres_max_4",
        chat_template=_template("", "<|im_start|>%s\n", "<|im_end|>\n", markers, media_first=True),
    )
    return processor, grids | {
        "text_config": {"model_type": "qwen2"},
        "vision_config": _VISION | {"model_type": "siglip_vision_model"},
        "vision_aspect_ratio": "anyres_max_4",
        "video_token_id": processor.video_token_id,
    }


def _internvl():
    named = {
        "start_image_token": "<img>",
        "end_image_token": "</img>",
        "context_image_token": "<IMG_CONTEXT>",
    }
    named["video_token"] = "<video>"
    colours = {"size": _SQUARE, "image_mean": [0.485, 0.456, 0.406], "image_std": [0.229, 0.224, 0.225]}
    markers = {"image": "<IMG_CONTEXT>\n", "video": "<video>\n"}
    processor = transformers.InternVLProcessor(
        transformers.GotOcr2ImageProcessor(crop_to_patches=False, max_patches=6, **colours),
        _tokenizer([*named.values(), "<|im_start|>", "<|im_end|>"], **named),
        transformers.InternVLVideoProcessor(size=_SQUARE),  # Its mean and deviation are not the pictures'.
        image_seq_length=4,
        chat_template=_template("", "<|im_start|>%s\n", "<|im_end|>\n", markers),
    )
    return processor, {
        "text_config": {"model_type": "qwen2"},
        "vision_config": _VISION,
        "image_seq_length": 4,
    }


def _gemma3():
    named = {
        "boi_token": "<start_of_image>",
        "eoi_token": "<end_of_image>",
        "image_token": "<image_soft_token>",
    }
    words = _tokenizer([*named.values(), "<start_of_turn>", "<end_of_turn>"], adds_start=True, **named)
    template = _template(
        "{{ bos_token }}", "<start_of_turn>%s\n", "<end_of_turn>\n", {"image": "<start_of_image>"}
    )
    processor = transformers.Gemma3Processor(
        transformers.Gemma3ImageProcessor(size=_SQUARE), words, template, 4
    )
    text = {
        "model_type": "gemma3_text",
        "sliding_window": 16,
        "layer_types": ["sliding_attention", "full_attention"],
    }
    config = {"text_config": text, "vision_config": _VISION, "mm_tokens_per_image": 4}
    return processor, config | {"image_token_id": words.image_token_id}


def _mistral3():
    processor = transformers.PixtralProcessor(
        transformers.PixtralImageProcessor(size={"longest_edge": 196}, patch_size=14),
        _tokenizer(["[IMG]", "[IMG_BREAK]", "[IMG_END]", "[INST]"], adds_start=True),
        patch_size=14,
        spatial_merge_size=2,
        chat_template=_template("{{ bos_token }}", "[INST]%s ", "</s>", {"image": "[IMG]"}),
    )
    vision = _VISION | {"model_type": "pixtral", "image_size": 196, "patch_size": 14, "head_dim": 16}
    return processor, {"text_config": {"model_type": "mistral"}, "vision_config": vision}


def _glm4v(name="Glm4v"):
    names = ["begin_of_image", "image", "end_of_image", "begin_of_video", "video", "end_of_video"]
    controls = [f"<|{name}|>" for name in names]
    words = _tokenizer([*controls, "[gMASK]", "<|system|>", "<|user|>", "<|assistant|>"])
    markers = {"image": "".join(controls[:3]), "video": "".join(controls[3:])}
    processor = getattr(transformers, f"{name}Processor")(
        getattr(transformers, f"{name}ImageProcessor")(size={"shortest_edge": 12544, "longest_edge": 60000}),
        words,
        getattr(transformers, f"{name}VideoProcessor")(size={"shortest_edge": 12544, "longest_edge": 80000}),
        chat_template=_template("[gMASK]", "<|%s|>\n", "</s>", markers),
    )
    keys = [f"{medium}{part}_token_id" for medium in ("image", "video") for part in ("_start", "", "_end")]
    vision = {"depth": 2, "num_heads": 2, "hidden_size": 32, "intermediate_size": 32, "out_hidden_size": 32}
    config = {"text_config": rope_settings(**_ROPE), "vision_config": vision}
    return processor, config | dict(zip(keys, words.convert_tokens_to_ids(controls), strict=True))


def _qwen3_5():
    words = _tokenizer(CONTROLS)
    processor = transformers.Qwen3VLProcessor(
        transformers.Qwen2VLImageProcessor(
            size={"shortest_edge": 4096, "longest_edge": 20000}, patch_size=16, **_HALVES
        ),
        words,
        transformers.Qwen3VLVideoProcessor(size={"shortest_edge": 4096, "longest_edge": 50000}),
        chat_template=TEMPLATE,
    )
    text = {"layer_types": ["linear_attention", "full_attention"], "rope_parameters": _ROPE}
    text |= {"linear_key_head_dim": 8, "linear_value_head_dim": 8}
    text |= {"linear_num_key_heads": 2, "linear_num_value_heads": 2}
    vision = {"depth": 2, "num_heads": 2, "hidden_size": 32, "intermediate_size": 32, "out_hidden_size": 32}
    keys = ["vision_start_token_id", "vision_end_token_id", "image_token_id", "video_token_id"]
    ids = dict(zip(keys, words.convert_tokens_to_ids(CONTROLS[2:]), strict=True))
    return processor, {"text_config": text, "vision_config": vision} | ids


def _glm46v():
    processor, config = _glm4v("Glm46V")
    config["text_config"]["model_type"] = "glm4v_text"
    return processor, config


def _qwen4():
    processor, config = _qwen3_5()
    config["text_config"] |= {"layer_types": ["linear_attention", "indexed_attention"], "hc_lowrank": 8}
    config["text_config"] |= {"indexer_n_heads": 2, "indexer_head_dim": 16}
    return processor, config


def _gemma4():
    named = {"boi_token": "<|image>", "eoi_token": "<image|>", "image_token": "<|image|>"}
    named |= {"boa_token": "<|audio>", "eoa_token": "<audio|>", "audio_token": "<|audio|>"}
    words = _tokenizer([*named.values(), "<|video|>", "<|turn>", "<turn|>"], adds_start=True, **named)
    processor = transformers.Gemma4Processor(
        transformers.Gemma4AudioFeatureExtractor(),
        transformers.Gemma4ImageProcessor(max_soft_tokens=70, patch_size=4),
        words,
        transformers.Gemma4VideoProcessor(max_soft_tokens=70, patch_size=4, num_frames=4),
        _template(
            "{{ bos_token }}", "<|turn>%s\n", "<turn|>\n", {"image": "<|image|>", "video": "<|video|>"}
        ),
    )
    text = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 64, "pad_token_id": 0}
    text |= {"use_bidirectional_attention": "vision", "hidden_size_per_layer_input": 0, "global_head_dim": 16}
    vision = _LAYERS | {
        "num_key_value_heads": 2,
        "head_dim": 16,
        "patch_size": 4,
        "position_embedding_size": 512,
    }
    return processor, {
        "text_config": text,
        "vision_config": vision,
        "video_token_id": processor.video_token_id,
    }


_BUILDERS = {
    "qwen4": _qwen4,
    "glm46v": _glm46v,
    "qwen3_5": _qwen3_5,
    "glm4v": _glm4v,
    "idefics3": _idefics3,
    "smolvlm": _smolvlm,
    "llava": _llava,
    "llava padding": _padding_llava,
    "llava_next": _llava_next,
    "llava_onevision": _llava_onevision,
    "internvl": _internvl,
    "gemma3": _gemma3,
    "mistral3": _mistral3,
}
MODELS = (*QWEN_FAMILIES, *_BUILDERS)
"""Each starts with its model type."""
_BUILDERS["gemma4"] = _gemma4  # Its family is learnt.
WITHOUT_VIDEO = ("idefics3", "llava", "llava padding", "llava_next", "gemma3", "mistral3")


def write_model(folder, name):
    if name in QWEN_FAMILIES:
        return write_checkpoint(folder, name)
    require_model_type(name.split()[0])
    processor, config = _BUILDERS[name]()
    processor.save_pretrained(folder)
    config["text_config"] = _TEXT | {"vocab_size": len(processor.tokenizer)} | config["text_config"]
    config = {"image_token_id": processor.image_token_id} | config
    transformers.AutoConfig.for_model(name.split()[0], **config).save_pretrained(folder)
    return folder


def edit_json(path, **values):
    path.write_text(json.dumps(json.loads(path.read_text()) | values))


AWKWARD_SIZES = [(640, 428), (97, 301), (113, 112), (23, 37), (701, 53), (224, 224)]


def write_awkward_rows(folder):
    """A picture of each awkward size; text alone; several pictures in two turns; and two videos."""
    for number, size in enumerate(AWKWARD_SIZES):
        photo(size, number).save(folder / f"{number}.png")
    write_video(folder / "a.mp4", 35)
    write_video(folder / "b.mp4", 53, size=(120, 160), rate=12)
    rows = [
        llava("<image>What is it?", "A blur.", image=f"{number}.png") for number in range(len(AWKWARD_SIZES))
    ]
    rows += [
        llava("What is 2 + 2?", "4", system="Be kind."),
        llava("<image> and\n<image>?", "No.", "And <image>", "Yes.", image=["1.png", "0.png", "3.png"]),
        llava("Look:<video>What moves?", "Bars.", video="a.mp4"),
        llava("<video>", "More bars.", video="b.mp4"),
    ]
    return write_rows(folder / "rows.json", rows)


def by_processor(processor, path, row, *, is_prompt=False, **options):
    """One LLaVA row of the file, as the model's own processor makes it."""
    messages = (
        [{"role": "system", "content": [{"type": "text", "text": row["system"]}]}] if "system" in row else []
    )
    for turn in row["conversations"][: -1 if is_prompt else None]:
        runs = re.split("<(image|video)>", turn["value"])
        content = [
            {"type": run} if i % 2 else {"type": "text", "text": run} for i, run in enumerate(runs) if run
        ]
        messages.append({"role": {"human": "user", "gpt": "assistant"}[turn["from"]], "content": content})
    template = processor.chat_template
    if "image" in row:
        options["images"] = [
            [Image.open(path.parent / name).convert("RGB") for name in np.ravel(row["image"])]
        ]
    if "video" in row:
        frames, fps = by_opencv(path.parent / row["video"])
        metadata = {"fps": fps, "total_num_frames": len(frames), "duration": len(frames) / fps}
        options = {"videos": [frames], "video_metadata": [metadata], "do_sample_frames": True} | options
        if type(processor).__name__.startswith("Qwen"):
            options.setdefault("fps", 2)
        elif processor.video_processor.fps is None and "fps" not in options:
            options.setdefault("num_frames", VIDEO_FRAMES)
        if isinstance(
            processor, transformers.SmolVLMProcessor
        ):  # It switches to a template with this branch.
            template = template.replace(
                "{% if part.type == 'text' %}",
                "{% if part.type == 'video' %}<video>{% elif part.type == 'text' %}",
            )
    text = processor.apply_chat_template(messages, chat_template=template, add_generation_prompt=is_prompt)
    adds_start = not text.startswith(processor.tokenizer.bos_token or "\0")
    inputs = processor(text=[text], return_tensors="pt", add_special_tokens=adds_start, **options)
    return {key: torch.as_tensor(value) for key, value in inputs.items() if key != "video_metadata"}
