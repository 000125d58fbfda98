import math
from collections import Counter

import pytest
import torch
from PIL import Image

from tests.support.batches import ids, load
from tests.support.files import golden_cases, golden_file
from tests.support.stores import token_recipe, write_store

pytestmark = pytest.mark.golden

ALWAYS_INT64 = ("modality", "sample_ids")


@pytest.mark.parametrize("case", golden_cases("token-stores.json", "cases"))
def test_rows(tmp_path, case):
    options = {"img_token_shift": 100, "length": 8, "resolution": 4} | case["options"]
    fields = {
        key: torch.tensor(one["data"], dtype=getattr(torch, one["dtype"]))
        for key, one in case["fields"].items()
    }
    format_ = {"prefix": [1, 7, 8, 2], "image_marker": [9], "img_token_shift": options["img_token_shift"]}
    format_ |= {
        "remove_padding": options.get("remove_txt_img_padding", False),
        "labels": options.get("allow_label", False),
    }
    if not format_["remove_padding"]:
        del format_["prefix"], format_["image_marker"]
    source = {"as_stored": case["source"] == "token_dataset", "limit": options.get("n_samples")}
    source |= {"repeat": options.get("n_duplicate") or 1}
    source["documents"] = options.get("returns_parquet", False) and options.get("require_sample_ids", False)
    rows = [
        {key: value[row].tolist() for key, value in fields.items()}
        for row in range(len(next(iter(fields.values()))))
    ]
    packing = {}
    if options.get("returns_raw_images"):
        format_["image"], packing = {"size": options["resolution"]}, {"max_tokens": options["length"]}
        rows = (
            [row | {"img": Image.new("RGB", (4, 4), "white")} for row in rows]
            if case["source"] == "rows"
            else rows
        )
    path = rows if case["source"] == "rows" else write_store(tmp_path, **fields)
    batches, _ = load(token_recipe(path, format_, source, packing=packing, on_error="raise"))

    for batch, expected in zip(batches, case["expect"], strict=True):
        assert batch.keys() - {"sample_ids"} == expected.keys() - {"sample_ids"}
        for key, one in expected.items():
            assert batch[key].dtype == (
                torch.int64 if key in ALWAYS_INT64 else getattr(torch, one["dtype"])
            ), key
            if "data" in one:
                assert batch[key].tolist() == [one["data"]], key
            else:
                assert (list(batch[key].shape), not batch[key].any()) == ([1, *one["shape"]], one["all_zero"])


@pytest.mark.parametrize("case", golden_cases("token-stores.json", "sample_id_cases"))
def test_sample_ids(case):
    rows = [{"input_ids": [5] * len(case["expect"]), "attention_mask": case["attention_mask"]}]
    assert load(token_recipe(rows))[0][0].sample_ids.tolist() == [case["expect"]]


@pytest.mark.parametrize("case", golden_cases("token-stores.json", "attribute_cases"))
def test_attribute_sets(tmp_path, renderer, case):
    data, options = case, case["options"]
    if isinstance(case["files"], str):
        data = next(
            c
            for c in golden_file("token-stores.json")["attribute_cases"]
            if f"as {c['name']}" == case["files"]
        )
    is_cub = "images.txt" in data["files"]
    sizes = data.get("image_sizes_wh") or {
        f"images/{name}": (9, 9) for name in data["files"]["images.txt"].split()[1::2]
    }
    for name, content in (data["files"] | sizes).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(content) if name in data["files"] else Image.new(
            "L", tuple(content)
        ).save(tmp_path / name)
    source = {"split": "train" if options.get("train", options.get("is_train")) else "test"}
    source |= (
        {"split_rule": "unidisc"}
        if is_cub
        else {"min_side": options["filter_resolution"], "gender": options["v2"]}
    )
    (batch,), _ = load(
        token_recipe(tmp_path, {"image": {"size": 8}}, source, "cub" if is_cub else "vggface"), **renderer
    )

    assert batch.img.shape == (len(case["expect"]), 3, 8, 8)
    for row, expected in enumerate(case["expect"]):
        found, mask = batch.input_ids[row].tolist(), batch.attention_mask[row].tolist()
        if is_cub:
            prefix = expected["input_ids_nonzero_prefix"]
            assert found == prefix + [0] * (expected["length"] - len(prefix))
            assert (batch.text[row], mask) == (expected["text"], [id_ > 0 for id_ in found])
        else:
            assert (found, batch.idx[row].item()) == (expected["input_ids"], expected["idx"])
            assert mask == expected.get("attention_mask", [1] * len(found))


@pytest.mark.parametrize("case", golden_cases("token-stores.json", "mixing_cases"))
def test_mixing(case):
    sources = [
        {"name": str(name), "kind": "dummy", "rows": size, "weight": "size" if weight < 0 else weight}
        for name, (size, weight) in enumerate(zip(case["sizes"], case["weights"], strict=True))
    ]
    assert abs(sum(case["expect_draws_per_round"]) - math.lcm(*case["sizes"])) < len(sources)
    batches, _ = load(
        {
            "tokenizer": "bytes",
            "format": "tokens",
            "packing": {"rows": sum(case["expect_draws_per_round"])},
            "sources": sources,
        },
        1,
    )
    counts = Counter(name for name, _, _ in ids(batches))
    assert [counts[source["name"]] for source in sources] == case["expect_draws_per_round"]
