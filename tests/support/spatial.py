"""Questions about ray-cast rooms, and a tiny model with a second encoder."""

from types import SimpleNamespace

import torch

from tests.support.files import write_rows
from tests.support.layouts import put, shots, whole
from tests.support.truth import assert_true

FRAMES = 12


def put_room(folder, frames=FRAMES):
    """In ScanNet's layout."""
    truth = shots(frames=frames)
    for number, shot in enumerate(truth):
        put(folder / f"color/{number}.jpg", shot.colour)
        put(folder / f"depth/{number}.png", whole(shot.depth))
        put(folder / f"pose/{number}.txt", shot.pose)
    put(folder / "intrinsic/intrinsic_depth.txt", truth[0].k)
    return truth


def questions(folder, checkpoint, rows=6, rooms=("scene0000_00",), encoder=None, source=None, **settings):
    """A recipe with rows as ScanQA has them."""
    for room in rooms:
        put_room(folder / "scans" / room)
    listed = [
        {
            "scene_id": rooms[row % len(rooms)],
            "question": "What is it?" + " Well?" * row,
            "answers": ["A room."],
        }
        for row in range(rows)
    ]
    keys = {"path": write_rows(folder / "scanqa.json", listed), "scenes_from": folder / "scans"}
    return {
        "format": {"name": "transformers", "second_encoder": encoder or {}},
        "tokenizer": checkpoint,
        "epochs": 1,
        "views": {"count": 4},
        "sources": [{"name": "data", "kind": "conversations", **keys, **(source or {})}],
    } | settings


def assert_group_is_true(group, truth, tolerance=2e-3):
    """The views are those of the shots, in order. Their pixels run from 0 to 1."""
    mean, std = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]
    batch = SimpleNamespace(
        packed_view_infos=[f"/{number}" for number in range(len(group["images"]))],
        packed_dino_image_tensor_list=(group["images"] - mean) / std,
        packed_intrinsics=group["intrinsics"],
        packed_extrinsics=group["poses"],
        packed_depths=group["depth"],
        packed_point_masks=group["mask"],
        packed_world_points=group["points"],
    )
    assert_true(batch, truth, tolerance)


class SpatialModel(torch.nn.Module):
    """Adds to each picture's token a feature of the view's patches under it."""

    def __init__(self, model):
        super().__init__()
        self.model, self.encoder = (
            model,
            torch.nn.Conv2d(3, model.get_input_embeddings().embedding_dim, 14, 14),
        )
        self.config, self._added = model.config, None
        model.model.language_model.register_forward_pre_hook(self._add, with_kwargs=True)

    def _add(self, module, arguments, keywords):
        embeds = keywords["inputs_embeds"]
        return arguments, keywords | {"inputs_embeds": embeds + self._added.view_as(embeds)}

    def forward(self, views, **batch):
        self._added = torch.zeros(batch["input_ids"].numel(), self.encoder.out_channels)
        for group in views:
            features = self.encoder(group["images"]).permute(0, 2, 3, 1).flatten(0, 2)
            self._added = self._added.index_add(0, group["tokens"].flatten(), features)
        return self.model(**batch)
