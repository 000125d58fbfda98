"""SPAR's marks. The expected frames and extents were read off pictures that G2VLM 5310772 drew."""

import json

import cv2
import numpy as np
import pytest
from PIL import Image, ImageColor

from dali_mm import DataError
from dali_mm.media.annotations import draw_marks
from dali_mm.preparation.prepare import Preparation
from dali_mm.sources.rows.fields import field
from dali_mm.sources.scene_qa.marks import annotations_by_frame
from tests.support.batches import assert_identical, load, once, picture_levels
from tests.support.files import llava, qa_row, save_recipe, write_rows, write_scene

GREY = (120, 120, 120)
ALL = [0, 1, 2, 3]
COLUMNS = {"red": 100, "green": 300, "blue": 500, "yellow": 700}
EVERY_MARK = (
    {f"{colour}_point": [[x, 100]] for colour, x in COLUMNS.items()}
    | {f"{colour}_bbox": [[x, 500, x + 100, 600]] for colour, x in COLUMNS.items()}
    | {"point_img_idx": [[3, 1, 0, 2]], "bbox_img_idx": [[2, 3, 1, 0]]}
)
UNMARKED = [
    "distance_infer_center_oc",
    "view_change_infer",
    "distance_infer_center_oc_mv",
    "camera_motion_infer",
    "spatial_imagination_oc_video_hard",
    "spatial_imagination_oo_video_hard",
    "appearance_order",
    "room_size",
    "obj_count",
    "nav",
]
FRAMES = {
    "obj_spatial_relation_oo": {"red_bbox": ALL, "blue_bbox": ALL},
    "depth_prediction_oc": {"red_point": ALL, "blue_point": ALL},
    "depth_prediction_oo": {"red_point": ALL, "green_point": ALL, "blue_point": ALL},
    "distance_prediction_oc": {"red_point": ALL},
    "distance_prediction_oo": {"red_point": ALL, "blue_point": ALL},
    "distance_infer_center_oo": {"red_point": ALL, "green_point": ALL, "blue_point": ALL},
    "spatial_volume_infer": {"red_bbox": ALL},
    "spatial_imagination_oc": {"red_bbox": ALL, "green_bbox": ALL, "blue_bbox": ALL},
    "spatial_imagination_oo": {"red_bbox": ALL, "green_bbox": ALL, "blue_bbox": ALL, "yellow_bbox": ALL},
    "position_matching": {"red_bbox": [0]},
    "depth_prediction_oc_mv": {"red_point": [3], "blue_point": [1]},
    "depth_prediction_oo_mv": {"red_point": [3], "green_point": [0], "blue_point": [1]},
    "distance_prediction_oc_mv": {"red_point": [3]},
    "distance_prediction_oo_mv": {"red_point": [3], "blue_point": [1]},
    "obj_spatial_relation_oc_mv": {"red_bbox": [2], "green_bbox": [2], "blue_bbox": [2]},
    "obj_spatial_relation_oo_mv": {"green_bbox": [3], "blue_bbox": [2]},
    "distance_infer_center_oo_mv": {"red_point": [3], "green_point": [1], "blue_point": [0]},
    "spatial_imagination_oc_mv": {"red_bbox": [1], "green_bbox": [2], "blue_bbox": [3]},
    "spatial_imagination_oo_mv": {"red_bbox": [1], "green_bbox": [2], "blue_bbox": [3], "yellow_bbox": [0]},
    "distance_prediction_oo_video": {"red_point": [3], "blue_point": [1]},
    "spatial_imagination_oo_video": {
        "red_bbox": [1],
        "green_bbox": [2],
        "blue_bbox": [3],
        "yellow_bbox": [0],
    },
    "spatial_imagination_oc_video": {"red_bbox": [1], "green_bbox": [2], "blue_bbox": [3]},
    "obj_frame_locate": {"red_bbox": [2]},
} | {name: {} for name in UNMARKED}

HIGH, LOW = [301, 203, 702, 506], [301, 503, 702, 955]
LABELLED_BOXES = {
    "type": "spatial_imagination_oo_video",
    "green_bbox": [HIGH],
    "blue_bbox": [LOW],
    "red_bbox": [HIGH],
    "yellow_bbox": [LOW],
    "bbox_img_idx": [ALL],
}
BOX_LIST = {"type": "spatial_imagination_map_mv", "bbox_list": [[HIGH, LOW]], "bbox_img_idx": [[0, 1]]}
POINT_LIST = {
    "type": "distance_infer_center_oo_video",
    "point_list": [[HIGH[:2], HIGH[2:]]],
    "point_img_idx": [[1, 0]],
}


def pictures(metadata, size=(640, 480)):
    return [draw_marks(Image.new("RGB", size, GREY), marks) for marks in annotations_by_frame(metadata, 4)]


def extent(picture, colour):
    """Left, top, right and bottom of the pixels of exactly that colour."""
    return Image.fromarray((np.array(picture) == ImageColor.getrgb(colour)).all(axis=2)).getbbox()


@pytest.mark.parametrize("name", FRAMES)
def test_each_type_draws_its_own_marks_on_their_frames(name):
    metadata = EVERY_MARK | {"type": name}
    if name == "obj_spatial_relation_oo_mv":
        metadata["red_bbox"] = None
    drawn = pictures(metadata, (1000, 1000))
    frames = {
        key: [index for index, picture in enumerate(drawn) if picture.getpixel(pixel) != GREY]
        for colour, x in COLUMNS.items()
        for key, pixel in ((f"{colour}_point", (x, 100)), (f"{colour}_bbox", (x - 14, 550)))
    }
    assert {key: indexes for key, indexes in frames.items() if indexes} == FRAMES[name]


def test_plain_marks_have_spars_extent():
    box = pictures({"type": "spatial_volume_infer", "red_bbox": [HIGH]})[0]
    disc = pictures({"type": "distance_prediction_oc", "red_point": [HIGH[:2]]})[0]
    assert (extent(box, "red"), extent(disc, "red")) == ((175, 79, 467, 261), (172, 77, 213, 118))


def test_overlapping_boxes_are_drawn_in_spars_order():
    metadata = {"type": "spatial_imagination_oc_mv", "bbox_img_idx": [[0, 1, 0]]}
    first = pictures(metadata | {"red_bbox": [HIGH], "green_bbox": [HIGH], "blue_bbox": [HIGH]})[0]
    assert (extent(first, "red"), extent(first, "green")) == (None, (175, 79, 467, 261))


@pytest.mark.parametrize(
    ("metadata", "frame", "colour", "under_opencv_4", "under_opencv_5"),
    [
        (BOX_LIST, 0, "blue", (162, 67, 480, 273), (162, 67, 480, 273)),
        (BOX_LIST, 0, "lime", (208, 240, 439, 309), (231, 254, 444, 306)),
        (BOX_LIST, 1, "lime", (208, 362, 427, 431), (231, 362, 444, 414)),
        (POINT_LIST, 0, "blue", (429, 222, 470, 263), (429, 222, 470, 263)),
        (POINT_LIST, 1, "lime", (213, 68, 444, 137), (215, 75, 433, 127)),
        (LABELLED_BOXES, 0, "lime", (162, 67, 480, 295), (162, 67, 480, 302)),
        (LABELLED_BOXES, 0, "white", (208, 240, 439, 309), (231, 254, 444, 306)),
        (LABELLED_BOXES, 1, "blue", (162, 211, 480, 480), (162, 211, 480, 480)),
        (LABELLED_BOXES, 1, "white", (208, 404, 427, 473), (231, 411, 444, 463)),
        (LABELLED_BOXES, 2, "red", (162, 67, 480, 295), (162, 67, 480, 302)),
        (LABELLED_BOXES, 3, "#00e1e1", (162, 211, 480, 480), (162, 211, 480, 480)),
    ],
)
def test_labelled_marks_have_spars_extent(metadata, frame, colour, under_opencv_4, under_opencv_5):
    """OpenCV 5 has another typeface under the same name."""
    expected = under_opencv_4 if cv2.__version__.startswith("4.") else under_opencv_5
    assert extent(pictures(metadata)[frame], colour) == expected


@pytest.mark.parametrize(
    ("metadata", "labels"),
    [
        (LABELLED_BOXES, ["object0", "object1", "object2", "object3"]),
        (LABELLED_BOXES | {"type": "spatial_imagination_oc_video"}, ["object0", "object1", "object2"]),
        (BOX_LIST, ["object0", "object1"]),
        (POINT_LIST, ["object0", "objectA"]),
    ],
)
def test_labels_name_the_objects_as_the_question_does(metadata, labels):
    assert [mark.label for marks in annotations_by_frame(metadata, 4) for mark in marks] == labels


@pytest.mark.parametrize("name", [None, "a_type_of_our_own"])
def test_a_row_of_no_known_type_draws_every_mark_in_the_usual_order(name):
    marks = annotations_by_frame(EVERY_MARK | {"type": name}, 4)
    assert [[(mark.kind, mark.colour) for mark in frame] for frame in marks] == [
        [("point", "blue"), ("bbox", "yellow")],
        [("point", "green"), ("bbox", "blue")],
        [("point", "yellow"), ("bbox", "red")],
        [("point", "red"), ("bbox", "green")],
    ]


@pytest.mark.parametrize(
    ("metadata", "message"),
    [
        (BOX_LIST | {"bbox_list": None}, "'bbox_list' needs 4 coordinates"),
        (POINT_LIST | {"point_img_idx": [[0, 4]]}, "needs a frame below 4"),
        (LABELLED_BOXES | {"bbox_img_idx": [[0, 1, 2]]}, "each of 4 marks"),
        (LABELLED_BOXES | {"blue_bbox": None}, "each of 3 marks"),
    ],
)
def test_marks_that_cannot_be_matched_to_frames_are_reported(metadata, message):
    with pytest.raises(DataError, match=message):
        annotations_by_frame(metadata, 4)


def test_metadata_may_be_the_text_that_pandas_prints():
    text = """{'type': 'null array([', 'red_bbox': null, 'blue_bbox': None,
        'bbox_list': array([array([array([1, 2, 3, 4]), array([ 5.,  6., -7.,  8.], dtype=float32)],
              dtype=object)], dtype=object)}"""
    assert field({"metadata": text}, "metadata", dict) == {
        "type": "null array([",
        "red_bbox": None,
        "blue_bbox": None,
        "bbox_list": [[[1, 2, 3, 4], [5, 6, -7, 8]]],
    }


@pytest.mark.parametrize("value", ["array(range(3))", "array([1]).tolist()", "array()", "list([1])", "nil"])
def test_no_other_call_or_name_is_accepted(value):
    with pytest.raises(DataError, match="neither JSON nor a Python literal"):
        field({"metadata": f"{{'red_point': {value}}}"}, "metadata", dict)


def test_labels_reach_the_batch_from_rows_and_from_prepared_shards(tmp_path, renderer):
    scene = write_scene(tmp_path / "scene", frames=4, colour=Image.new("RGB", (280, 280), GREY))
    plain = {"type": "distance_prediction_oc_mv", "red_point": [[250, 500]], "point_img_idx": [[1]]}
    rows = [qa_row(scene, ALL, metadata=json.dumps(marks)) for marks in (LABELLED_BOXES, POINT_LIST, plain)]
    recipe = once("scene_qa", str(write_rows(tmp_path / "rows.jsonl", rows)), shuffle=False)
    batches, _ = load(recipe, **renderer)
    drawn = [
        picture for marks in (LABELLED_BOXES, POINT_LIST, plain) for picture in pictures(marks, (280, 280))
    ]
    for levels, picture in zip(picture_levels(batches[0]), drawn, strict=True):
        assert np.abs(levels - np.array(picture)).max() < 0.01

    Preparation(tmp_path / "out").run(save_recipe(tmp_path, recipe))
    assert_identical(load(tmp_path / "out", **renderer)[0], batches)
    stored = b"".join(path.read_bytes() for path in (tmp_path / "out").rglob("*") if path.is_file())
    assert b'[["point","red",[250.0,500.0]]]' in stored  # As the first release wrote it.


def test_a_conversation_is_marked_by_its_spar_info(tmp_path, renderer):
    Image.new("RGB", (280, 280), GREY).save(tmp_path / "a.png")
    row = llava("<image>" * 4 + "Where?", "There.", images=["a.png"] * 4, spar_info=json.dumps(BOX_LIST))
    (batch,), _ = load(once("conversations", write_rows(tmp_path / "rows.jsonl", [row])), **renderer)
    for levels, picture in zip(picture_levels(batch), pictures(BOX_LIST, (280, 280)), strict=True):
        assert np.abs(levels - np.array(picture)).max() < 0.01
